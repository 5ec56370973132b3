"""Rows for batch jobs, of few enough shapes that the tests share their compiled programs."""

import json

OPTIONS = {"slots": 4, "temperature": 1.0, "max_new_tokens": 12}


def folder_of(model):
    return str(next(iter(model.origin.tensors.values())).file.parent)


def questions(count):
    """Each renders to between 33 and 64 tokens."""
    return [
        {"id": f"q{n}", "prompt": f"Qué {n}?" + "!" * (n % 7), "max_new_tokens": 1 + n * 5 % 12, "label": [n]}
        for n in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def by_id(records):
    records = list(records)
    assert len({record["id"] for record in records}) == len(records)
    return {record["id"]: record for record in records}
