"""A checkpoint's chat template is a stranger's program."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import zoo
from zoo.inputs.chat import ChatTemplate

MESSAGES = [{"role": "user", "content": "Hi"}]
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "5 seconds"),
        ("{{ messages[0].content * 2 ** 24 }}", "characters"),
        pytest.param("{{ messages[0].content * 2 ** 32 }}", "MiB of memory", marks=ON_LINUX),
    ],
)
def test_a_template_past_a_limit_is_refused_and_the_next_one_runs(source, limit):
    with pytest.raises(zoo.CapacityError, match=limit):
        ChatTemplate(source).render(MESSAGES)
    assert ChatTemplate("{{ messages[0].content }}").render(MESSAGES) == "Hi"


def test_threads_get_their_own_results():
    template, texts = ChatTemplate("{{ messages[0].content }}"), [str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda text: template.render([{"role": "user", "content": text}]), texts)) == texts
