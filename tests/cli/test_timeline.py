import json
import shutil
import signal

import pytest
import trio
from booking import VERSION_1, recorded
from playwright.sync_api import expect, sync_playwright
from stages import make_agent

from pipeflow.cli import main
from pipeflow.cli.timeline.chart import chart_of
from pipeflow.observers.frames.reading import read_recording
from pipeflow.services.base import ServiceError
from pipeflow.testing import ScriptedLLM, ToolCall, simulate_call

CHROMIUM = shutil.which("chromium")
HEADER, *LINES = VERSION_1.read_bytes().splitlines(keepends=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.jsonl"


def timeline(*arguments):
    handler = signal.getsignal(signal.SIGINT)
    try:
        return main(["timeline", *map(str, arguments)])
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.fixture(scope="module")
def chromium():
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def view(chromium, tmp_path):
    """Any exception or message in the page, or any request but for itself, fails the test."""
    page, problems, html = chromium.new_page(), [], tmp_path / "page.html"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: problems.append(line.text))
    page.on("request", lambda sent: sent.url != html.as_uri() and problems.append(sent.url))

    def open_page(recording):
        assert timeline(recording, "-o", html) == 0
        page.goto(html.as_uri())
        return page

    yield open_page
    page.close()
    assert problems == []


def test_the_page_goes_beside_the_recording_and_is_as_private(path, capsys):
    shutil.copy(VERSION_1, path)
    assert timeline(path) == 0
    assert capsys.readouterr().out == f"{path.with_suffix('.html')}\n"
    assert path.with_suffix(".html").stat().st_mode & 0o777 == 0o600
    assert timeline(path, "-o", path) == 1
    assert path.read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize("name", ["other.jsonl", "call.wav", "misnamed.html"])
def test_only_a_page_is_ever_overwritten(tmp_path, name, capsys):
    kept = b"RIFF and so on" if name.endswith("wav") else VERSION_1.read_bytes()
    (other := tmp_path / name).write_bytes(kept)
    assert (timeline(VERSION_1, "-o", other), other.read_bytes()) == (1, kept)
    assert "is not a web page" in capsys.readouterr().err
    assert [timeline(VERSION_1, "-o", tmp_path / "page") for _ in range(2)] == [0, 0]


def test_a_held_reply_does_not_play_and_feedback_is_no_turn():
    chart = chart_of(read_recording(VERSION_1), "")
    bars = [bar for lane in chart.lanes for bar in lane.bars]
    first, second = (bar for bar in bars if bar.kind == "hold")
    _, before, between, _ = (bar for bar in bars if bar.kind == "playback")
    assert (before.end, between.start, between.end) == (first.start, first.end, second.start)
    assert [turn.said for turn in chart.turns] == ["A table, please. On Friday.", "Seven is fine."]
    assert dict(chart.turns[1].parts)["tools"] == pytest.approx(0.9)


def test_feedback_in_a_new_recording_joins_no_turn(path):
    async def script(caller):
        await caller.say("Hours?")
        await caller.barge_in("mm-hm", after=1)
        await caller.listen()
        await caller.say("Thanks.")
        await caller.listen()

    agent = make_agent(ScriptedLLM(["We open at nine every day.", "Bye."]))
    trio.run(simulate_call, recorded(agent, path), script)
    assert [turn.said for turn in chart_of(read_recording(path), "").turns] == ["Hours?", "Thanks."]


def test_the_page_shows_the_call(view):
    page = view(VERSION_1)
    assert {"STT", "LLM", "Tools", "TTS"} < set(page.locator("#names div").all_inner_texts())
    counts = {"speech": 4, "playback": 4, "hold": 2, "discarded": 1, "failed": 1, "interruption": 1}
    assert {kind: page.locator(f"#canvas .{kind}").count() for kind in counts} == counts
    page.hover(".bar.tool")
    expect(page.locator("#detail")).to_contain_text('returned {"reference": 42}')
    page.click("#by-delay")
    expect(page.locator("tbody tr").first).to_contain_text("Seven is fine.")


def test_what_was_said_stays_text(view, path):
    markup = "</script><!--<script><img src=x onerror=alert(1)> $chart ${x}"

    async def script(caller):
        await caller.type(markup)
        await caller.listen()

    llm = ScriptedLLM([[markup, ToolCall(markup)], ServiceError(markup)], name=markup)
    trio.run(simulate_call, recorded(make_agent(llm), path), script)
    page = view(path)
    expect(page.locator("tbody td").nth(1)).to_have_text(markup)
    page.locator(".bar.error").dispatch_event("pointerenter")
    expect(page.locator("#detail")).to_contain_text(markup)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_of_an_hour_only_what_is_in_view_is_drawn(view, path):
    lines = [json.loads(each) for each in LINES]
    path.write_bytes(HEADER)
    with path.open("a") as file:
        for start in range(0, 3600, 16):
            file.writelines(json.dumps(each | {"t": each["t"] + start}) + "\n" for each in lines)
    page = view(path)
    assert page.locator("tbody tr").count() == 450
    page.locator("tbody tr").last.click()
    expect(page.locator(".time").last).to_contain_text("60:")
    assert 0 < page.locator("#canvas .speech").count() < 20


def test_a_call_that_had_only_begun_can_be_drawn(view, path):
    path.write_bytes(HEADER)
    expect(view(path).locator("#summary")).to_contain_text("the recording breaks off")


BAD_FILES = {
    "it is empty": b"",
    "not a recording": b"RIFF\xff\xfe\x00\n",
    "version 2, and this reads 1: upgrade pipeflow": HEADER.replace(b'n":1', b'n":2'),
    "line 2 is not a JSON object": HEADER + b"{oops\n" + LINES[0],
    "line 2 needs a 'kind'": HEADER + b"{}\n",
    "line 2: invalid value for type, expected float @ $.t": HEADER + b'{"kind":"note","t":NaN}\n',
    "line 2 names a stage": HEADER + b'{"kind":"frame","t":0,"type":"Frame","stage":99}\n',
    "request 5, which has not begun": HEADER + b'{"kind":"ended","t":0,"id":5}\n',
    "No such file": None,
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_a_bad_file_gets_one_line(path, capsys, problem):
    if BAD_FILES[problem] is not None:
        path.write_bytes(BAD_FILES[problem])
    assert timeline(path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line and str(path) in line


def test_a_file_that_an_editor_has_saved_reads_the_same(path):
    path.write_bytes(b"\xef\xbb\xbf" + VERSION_1.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert chart_of(read_recording(path), "") == chart_of(read_recording(VERSION_1), "")
