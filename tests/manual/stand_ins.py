"""What the examples get in place of published models, and the environment that they run in."""

import os
from pathlib import Path

from tests.support.devices import environment

ROOT = Path(__file__).parents[2]

# Any other hub id fails, since the examples run offline. So a misspelt one is noticed.
_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "Qwen/Qwen3.5-0.8B",
    "Qwen/Qwen3.5-4B",
    "Qwen/Qwen3.5-9B",
    "Qwen/Qwen3.5-35B-A3B",
    "fishaudio/drama-3",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
REPLACEMENTS = {
    **dict.fromkeys(_MODELS, "demo"),
    "stabilityai/sdxl-vae": "demo-vae",
    "Qwen/Qwen3-ASR-0.6B": "./asr",
    # The demo's template takes no tools.
    "Qwen/Qwen3-0.6B": "./retriever",
    "Qwen/Qwen3-Embedding-0.6B": "./retriever",
    "Qwen/Qwen3-Reranker-0.6B": "./retriever",
    "gs://BUCKET": "bucket",
    # Sizes that suit only a published model.
    'zoo.random("qwen3.5-35b-a3b")': 'zoo.random(zoo.load("demo").config)',
    "expert_cache_size=96": "expert_cache_size=4",
    "[248046, *range(248099, 252195)]": "[4, *range(300, 384)]",
    "--max-pixels 262144": "--max-pixels 4096",
    "--resize 1024 --crop 1024": "--resize 32 --crop 32",
    "resize=256, crop=256": "resize=32, crop=32",
    "SIDE = 256": "SIDE = 96",
    "512 * 512}}": "64 * 64}}",
    # With a token for each byte, both would begin with the same one.
    '(" Paris", " Rome")': '("Paris", "Rome")',
    # Enough to show that the research page's hybrid learns.
    "in range(150)": "in range(25)",
    # Enough for the notebooks' recall to be learnt, and for each kind of post-training to move.
    "= 8, 16, 300": "= 8, 16, 150",
    "DPO_STEPS = 8, 20": "DPO_STEPS = 4, 4",
    # lm-eval's own tasks need the hub.
    "arc_easy,hellaswag": "quiz.yaml",
    "gsm8k": "quiz.yaml",
    'tasks=["arc_easy"]': 'tasks=["quiz.yaml"], task_manager=lm_eval.tasks.TaskManager(include_defaults=False)',
    '["arc_easy"]': '["quiz"]',
}


def with_stand_ins(code, *, keep=()):
    for published, stand_in in REPLACEMENTS.items():
        if published not in keep:
            code = code.replace(published, stand_in)
    return code


def example_environment(devices, programs, *, offline=True):
    """Many examples compile the same programs, so they share the folder `programs`."""
    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(programs.with_name("no-models"))}
    return (environment(devices) | (no_hub if offline else {})) | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "JAX_COMPILATION_CACHE_DIR": str(programs),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
