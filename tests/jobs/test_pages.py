"""Documents: one page as a picture, and a job's record for each page."""

import io

import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support.jobs import by_id, folder_of, write_rows
from tests.support.tiny import picture
from zoo.cli import main
from zoo.inputs import pages
from zoo.inputs.pages import page_count, read_page

PAGES = [Image.fromarray(picture(height, 48)) for height in (48, 64, 80)]
SHORT = {"max_new_tokens": 4}


def document(kind, images=PAGES, **options):
    if kind == "PDF":
        pytest.importorskip("pypdfium2")
    first, *rest = (image.copy() for image in images)  # Pillow leaves an encoder's settings on a picture.
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=rest, **options)
    return file.getvalue()


def test_a_pdf_is_drawn_at_the_resolution_that_is_asked_for():
    content = document("PDF", [Image.new("RGB", (72, 144), colour) for colour in ("red", "blue")])
    assert page_count(content) == 2 and read_page(content, 1).size == (200, 400)
    assert read_page(content, 2, dpi=36).size == (36, 72)
    np.testing.assert_allclose(read_page(content, 2).getpixel((50, 50)), (0, 0, 255), atol=3)


def test_a_page_of_a_tiff_is_that_picture(hybrid):
    content = document("TIFF")
    np.testing.assert_array_equal(hybrid.encode_image(content, page=2), hybrid.encode_image(PAGES[1]))
    with pytest.warns(UserWarning, match="page"):
        np.testing.assert_array_equal(hybrid.encode_image(content), hybrid.encode_image(PAGES[0]))


def test_a_fax_is_shown_in_its_true_shape():
    content = document("TIFF", [Image.new("1", (80, 50), 1)] * 2, dpi=(204, 98), compression="group4")
    assert read_page(content, 2).size == (80, 104)


def test_bad_documents_are_named(hybrid, monkeypatch):
    pdf, tiff = document("PDF"), document("TIFF")
    for call, message in [
        (lambda: read_page(tiff, 4), "no page 4; its last is 3"),
        (lambda: read_page(PAGES[0], 2), "no page 2"),
        (lambda: read_page(pdf[: len(pdf) // 3], 1), "cannot|damaged"),
        (lambda: read_page(pdf, 1, dpi=100_000), "at 100000 dpi"),
        (lambda: hybrid.encode_image(pdf), "page"),
        (lambda: hybrid.encode_image(pdf, page=0), "page"),
    ]:
        with pytest.raises(zoo.InputError, match=message):
            call()
    monkeypatch.setattr(pages, "MAX_PAGES", 2)
    for content in (pdf, tiff):
        with pytest.raises(zoo.InputError, match="more than the limit of 2 pages"):
            page_count(content)


@pytest.mark.parametrize("kind", ["TIFF", "PDF"])
def test_a_job_has_a_record_for_each_page(hybrid, tmp_path, kind):
    (tmp_path / "scan").write_bytes(content := document(kind, resolution=200))
    rows = [{"id": "a", "prompt": "Read.", "images": ["scan"], "page": "x"}, {"id": "b", "prompt": "Hi"}]
    rows += [{"id": "c", "prompt": "Read.", "images": ["late"]}]
    path, output = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    assert main(["batch", folder_of(hybrid), str(path), str(output), "--pages", "--max-new-tokens", "4"]) == 3
    assert "late" in by_id(zoo.read_results(output))["c#1"]["error"]
    (tmp_path / "late").write_bytes(content)
    hybrid.run_job(path, output, pages=True, retry_errors=True, **SHORT)
    records = by_id(zoo.read_results(output))
    assert sorted(records) == ["a#1", "a#2", "a#3", "b", "c#1", "c#2", "c#3"]
    for page in (1, 2, 3):
        record, alone = records[f"a#{page}"], hybrid.generate("Read.", images=read_page(content, page), **SHORT)
        assert (record["document"], record["page"], record["input_page"]) == ("a", page, "x")
        assert (record["text"], record["prompt_tokens"]) == (alone.text, alone.prompt_tokens)
    with pytest.raises(zoo.JobError, match="pages"):
        hybrid.run_job(path, output, **SHORT)
