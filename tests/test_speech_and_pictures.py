import pytest
from speech_and_pictures import Painter, requests, slide_show
from stages import Probe, Speaker

from pipeflow import ImageFrame, Pipeline, TextFrame
from pipeflow.testing import ScriptedLLM, ScriptedTTS, run_frames


@pytest.mark.parametrize(("painting_takes", "shown_at"), [(0, [0, 2, 4, 6]), (5, [5, 10, 15, 20])])
async def test_each_picture_appears_as_its_description_begins(painting_takes, shown_at):
    llm = ScriptedLLM(
        ["Buds. They open.", "Sun. It burns.", "Leaves. They fall.", "Snow. It lies."]
    )
    painter = Pipeline([Probe({TextFrame: painting_takes}), Painter()])
    run = await run_frames([*slide_show(llm, ScriptedTTS(), painter), Speaker()], requests())
    assert run.downstream.times_of(ImageFrame) == shown_at
    assert run.downstream.times_of(TextFrame)[::4] == pytest.approx([at + 0.4 for at in shown_at])
    assert "".join(run.downstream.texts[:4]) == "Spring. Buds. They open."
