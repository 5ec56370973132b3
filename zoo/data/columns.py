"""From the columns that a user's data has to the fields that a job or a run reads."""

import contextlib
import datetime
import functools
import numbers
import os
import uuid
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from PIL import Image

from zoo.configs.fields import load_json
from zoo.data.folders import MEDIA, RECORDINGS, suffix_of
from zoo.data.jsonl import as_text
from zoo.data.row import Row, folded
from zoo.data.template import BRACES, Template
from zoo.errors import InputError
from zoo.inputs.cells import from_cell
from zoo.inputs.messages import is_given

_NAMES_LISTED = 30
_WRITABLE = str, numbers.Number, os.PathLike, datetime.date, datetime.time, datetime.timedelta, uuid.UUID


class Needs(NamedTuple):
    """A row must have all the fields of one of `ways`. `media` says which files of a folder are rows.

    A job `copies` the other fields to its output, which cannot hold files, or hands them back `as_given`.
    Unless `strict`, JSON Lines that lack the fields are only rows that fail.
    """

    ways: tuple[tuple[str, ...], ...]
    remedy: str
    media: Mapping[str, str] = MEDIA
    copies: bool = True
    as_given: bool = False
    strict: bool = True


_ASK = "give a prompt such as --prompt 'Is the {part} damaged?'"
TO_ANSWER = Needs((("prompt",), ("messages",), ("audio",), ("audios",)), _ASK)
TO_TRANSCRIBE = Needs((("audio",), ("audios",)), "name its column with --column audio=NAME", RECORDINGS)
TO_EMBED = Needs((("text",),), "name its column with --column text=NAME, or give --text '{title}: {body}'", {})
TO_REWARD = Needs((("prompt",), ("messages",), ("conversations",), ("instruction",)), _ASK, copies=False)
TO_LEARN = Needs(
    (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"), ("chosen",), ("text",)),
    "make them of other columns, as in --prompt '{question}' --completion '{answer}'",
    copies=False,
)

# Each name of a field of media, with the one that holds a list.
_MEDIA_FIELDS = {name: f"{kind}s" for kind in ("image", "video", "audio") for name in (kind, f"{kind}s")}
_MESSAGE_FIELDS = ("messages", "conversations")
# What a cell of a CSV file may spell as JSON. Other fields are text, or read their own JSON.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("messages", "conversations", "choices", "guided_choice", "stop", "stop_token_ids"), list),
    **dict.fromkeys(_MEDIA_FIELDS, list),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty"), int | float),
    **dict.fromkeys(("max_new_tokens", "max_tokens", "max_completion_tokens", "seed", "top_k"), int | float),
    **dict.fromkeys(("enable_thinking", "raw", "add_generation_prompt", "continue_final_message", "ignore_eos"), bool),
}
_OTHER_FIELDS = (
    *("id", "prompt", "system", "tools", "json_schema", "language", "reasoning_effort", "prompt_name", "text"),
    *("completion", "chosen", "rejected", "instruction", "input", "output"),
    *("template_options", "image_options", "video_options", "audio_options"),
)


class Columns:
    """`templates` fill fields, `columns` has the column of each field, and those in `carry` are only data."""

    def __init__(self, needs: Needs, columns: Any = None, carry: Any = None, **templates: str | None) -> None:
        self.needs, self._columns, self.carry = needs, _checked_columns(columns), _checked_carry(carry)
        self._templates = {field: Template(field, text) for field, text in templates.items() if text is not None}
        for field in self._templates.keys() & self._columns.keys():
            raise InputError(f'"{field}" has both a template and a column; give one')
        self._made = {*self._templates, *self._columns}
        groups = [*(template.names for template in self._templates.values()), *self._columns.values()]
        self._named = list(dict.fromkeys(name for names in groups for name in names))
        self._warned: set[str] = set()

    @property
    def settings(self) -> dict[str, Any]:
        """What was given, as JSON's values."""
        templates = {f"{field} template": template.text for field, template in self._templates.items()}
        return templates | ({"columns": self._columns} if self._columns else {})

    @functools.cached_property
    def only_data(self) -> frozenset[str]:
        """A column that goes into another field is no option, though it be called "choices" or "temperature"."""
        used = {*self._named, *map(folded, self._named)} - {"id", *_MEDIA_FIELDS, *self._made}
        return frozenset({*self.carry, *map(folded, self.carry), *used})

    def is_header(self, names: Collection[str]) -> bool:
        # A fixed prompt asks for no column, and then the media mark the header.
        return not self._missing(names) and bool(self._named or not self._made or {"id", *_MEDIA_FIELDS} & set(names))

    def complaint(self, source: str, names: Collection[Any]) -> str | None:
        """Why a source with these columns cannot be used, if so."""
        if (missing := self._missing(names)) is None:
            return None
        listed = [f'"{name}"'[:60] for name in names][:_NAMES_LISTED] + ["..."] * (len(names) > _NAMES_LISTED)
        return f"{source} has no {missing[0]}, only {', '.join(listed) or 'bare values'}; {missing[1]}"

    def stays_as_given(self, name: str) -> bool:
        return self.needs.as_given and name not in _MEDIA_FIELDS and folded(name) not in map(folded, self._named)

    def _missing(self, names: Collection[Any]) -> tuple[str, str] | None:
        """What rows with these columns lack, and the remedy."""
        for name in self._named:
            if _key_in(names, name) is None:
                is_filled = any(name in template.names for template in self._templates.values())
                return f'column "{name}"', f"name one of those{f', or {BRACES}' if is_filled else ''}"
        fields = (set(names) - self.only_data) | self._made
        if any(fields.issuperset(way) for way in self.needs.ways):
            return None
        return " or ".join(" with ".join(f'"{name}"' for name in way) for way in self.needs.ways), self.needs.remedy

    def arranged(self, rows: Iterable[Row]) -> Iterator[Row]:
        """With the fields that templates and named columns make."""
        return map(self._arranged, rows) if self._made else iter(rows)

    def typed(self, rows: Iterable[Row]) -> Iterator[Row]:
        """For rows of text alone: each option has the number, list or truth value that its cell spells."""
        for row in rows:
            names = (row.value or {}).keys() & _TYPES.keys() - self.only_data
            yield row._replace(value=row.value | {n: _spelt(row.value[n], _TYPES[n]) for n in names}) if names else row

    def without_unread_bytes(self, rows: Iterable[Row]) -> Iterator[Row]:
        """A record cannot hold a file, so of a column of files that the model is not shown only the paths go on."""
        for row in rows:
            cells = row.value if isinstance(row.value, Mapping) and self.needs.copies else {}
            unread = [key for key in cells if not self._is_shown(key) and _holds_files(cells[key])]
            for key in set(unread) - self.carry:
                self._warn(key, f'the column "{key}" holds bytes, which are neither read nor copied')
            yield row._replace(value={**cells, **{key: _paths_of(cells[key]) for key in unread}}) if unread else row

    def warn_of_unread_media(self, row: Any) -> None:
        """Were a picture's column not named, every answer would be a guess."""
        if not isinstance(row, Mapping) or not self.needs.media:
            return
        if {*row, *self._made}.isdisjoint({*_MEDIA_FIELDS, *_MESSAGE_FIELDS}):
            known = {"id", *(name for way in self.needs.ways for name in way), *self.only_data}
            for name, cell in row.items():
                if folded(name) not in known and (kind := _kind_of(cell)):
                    self._warn(name, f'the model is not shown the column "{name}"; to show it: --column {kind}={name}')

    def _is_shown(self, key: Any) -> bool:
        return key in (*_MEDIA_FIELDS, *_MESSAGE_FIELDS, "prompt") and key not in self.carry

    def _arranged(self, row: Row) -> Row:
        """A row that fails still gets the fields that can be made, above all its id."""
        if row.error is not None:
            return row
        if not isinstance(cells := from_cell(row.value), Mapping):
            return Row(row.place, None, f"{row.place} must be an object with columns, not {type(cells).__name__}")
        made, errors = self._set_aside(cells), []
        for field in (*self._columns, *self._templates):
            try:
                if field in self._columns:
                    found = [self._cell(cells, name, row.place) for name in self._columns[field]]
                    made[field] = found[0] if len(found) == 1 else [one for cell in found for one in _listed(cell)]
                else:
                    has_media = any(is_given(made.get(name)) for name in _MEDIA_FIELDS)
                    made[field] = self._filled(field, cells, row.place, has_media)
            except InputError as error:
                errors.append(str(error))
        return Row(row.place, made, errors[0] if errors else None)

    def _cell(self, cells: Mapping[Any, Any], name: str, place: str) -> Any:
        if (key := _key_in(cells, name)) is None:
            raise InputError(f'the row has no "{name}", only {", ".join(map(str, cells)) or "nothing"}')
        if not is_given(cells[key]):
            self._warn(f"empty {name}", f'"{name}" is empty in {place}, and perhaps in later rows')
        return from_cell(cells[key])

    def _filled(self, field: str, cells: Mapping[Any, Any], place: str, has_media: bool) -> str:
        texts = {}
        for name in self._templates[field].names:
            try:
                texts[name] = as_text(self._cell(cells, name, place))
            except (TypeError, RecursionError):
                raise InputError(f'"{name}" holds no text; if it is a picture, use --column image={name}') from None
        filled = self._templates[field].filled(texts)
        # A spreadsheet's row of totals or of units is like this. A question about a picture may do without its hint.
        if texts and not any(texts.values()) and not (has_media and field == "prompt" and filled.strip()):
            raise InputError(f'"{next(iter(texts))}" is empty, so there is nothing to make the {field} of')
        return filled

    def _set_aside(self, row: Mapping[Any, Any]) -> dict[Any, Any]:
        """The row, with "input_" before the name of each field whose place a made one takes."""
        replaced = self._made | ({"messages"} if "prompt" in self._made else set())
        used, kept = {_key_in(row, name) for name in self._named}, {}
        shown = {_key_in(row, name) for field in filter(self._is_shown, self._columns) for name in self._columns[field]}
        for key, cell in row.items():
            name = key
            if _MEDIA_FIELDS.get(key, key) in replaced:
                while name in row:
                    name = f"input_{name}"
                if key not in used and key != "id" and is_given(cell):
                    self._warn(key, f'the rows\' own "{key}" is not read, since another takes its place')
            kept[name] = _paths_of(cell) if key in shown or (name != key and _holds_files(cell)) else cell
        return kept

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)


def _checked_columns(columns: Any) -> dict[str, list[str]]:
    if not isinstance(columns, Mapping | None):
        raise InputError(f'columns must be a dict such as {{"image": "photo"}}, not {columns!r}')
    checked: dict[str, list[str]] = {}
    for field, given in (columns or {}).items():
        if field not in (*_TYPES, *_OTHER_FIELDS):
            raise InputError(f'"{field}" is no field of a row; the field comes first, as in image=photo or id=sku')
        names = checked.setdefault(_MEDIA_FIELDS.get(field) or field, [])
        names += given if isinstance(given, list | tuple) else [given]
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError(f'the column for "{field}" must be given by its name, not as {given!r}')
        if len(names) > 1 and field not in _MEDIA_FIELDS:
            raise InputError(f'"{field}" takes one column, not {" and ".join(names)}')
    return checked


def _checked_carry(carry: Any) -> set[str]:
    names = [carry] if isinstance(carry, str) else carry or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InputError(f"carry must be a list of the names of fields, not {carry!r}")
    return set(names)


def _key_in(keys: Collection[Any], name: str) -> Any:
    """The column of this very name, or else of this name in another letter case."""
    return name if name in keys else next((key for key in keys if folded(key) == folded(name)), None)


def _spelt(cell: Any, kind: Any) -> Any:
    """A cell that spells no value of this kind stays text, and whatever reads its field says what is wrong."""
    with contextlib.suppress(ValueError):
        if isinstance(cell, str):
            value = load_json(cell.lower() if kind is bool else cell, strict=False)
            value = bool(value) if kind is bool and value in (0, 1) else value
            return value if isinstance(value, kind) else cell
    return cell


def _listed(cell: Any) -> list[Any]:
    return list(cell) if isinstance(cell, list | tuple) else [cell] if is_given(cell) else []


def _is_file(cell: Any) -> bool:
    """Whether it has a file's contents, and not just its path."""
    if isinstance(cell, Mapping):
        return isinstance(cell.get("bytes"), bytes) or cell.keys() >= {"array", "sampling_rate"}
    return isinstance(cell, bytes | bytearray | memoryview | Image.Image)


def _holds_files(cell: Any) -> bool:
    """At any depth."""
    if isinstance(cell, str | int | float | None):
        return False
    inner = (
        cell.values()
        if isinstance(cell := from_cell(cell), Mapping)
        else cell
        if isinstance(cell, list | tuple)
        else ()
    )
    return _is_file(cell) or any(map(_holds_files, inner))


def _paths_of(cell: Any) -> Any:
    """With each file's path in its place, or None."""
    # A named tuple, such as a recording with its rate, is one source.
    if type(cell := from_cell(cell)) in (list, tuple):
        return [_paths_of(one) for one in cell]
    if not isinstance(cell, Mapping):
        return cell if isinstance(cell, _WRITABLE) else None
    if _is_file(cell) or cell.keys() == {"bytes", "path"}:
        return cell.get("path")
    return {key: _paths_of(one) for key, one in cell.items()}


def _kind_of(cell: Any) -> str | None:
    """Of the media that a cell holds or names."""
    path = next(iter(_listed(_paths_of(cell))), None)
    kind = MEDIA.get(suffix_of(os.fsdecode(path))) if isinstance(path, str | os.PathLike) else None
    return kind or ("image" if any(map(_is_file, _listed(from_cell(cell)))) else None)
