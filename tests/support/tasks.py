"""Small lm-eval tasks whose questions lie in a local file."""

import json

QUESTIONS = [
    {"question": "Which is red?", "choices": ["a rose", "snow", "a rat"], "answer": 0},
    {"question": "Which one is cold?", "choices": ["fire", "ice", "tea"], "answer": 1},
    {"question": "Which flies?", "choices": ["a cow", "a cat", "a crow"], "answer": 2},
]


def write_task(folder, name, **changes):
    """Multiple choice, unless the `changes` say otherwise. JSON is YAML too."""
    (data := folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (file := folder / f"{name}.yaml").write_text(json.dumps(config | changes))
    return str(file)
