"""The playground with a real speech model."""

import pytest

from tests.sdk.cores.speech.recordings import CLIPS
from tests.sdk.server.pages.playground.pages import fields, load, output_of, run
from tests.sdk.server.serving import serving
from treadle.cores import open_core


@pytest.mark.slow
def test_a_speech_model_transcribes(browser):
    speech = {"ears": open_core("openai/whisper-tiny", quantization="int8")}
    with serving([], speech) as served, browser.new_page() as page:
        load(page, served)
        page.select_option("#model", "ears")
        page.set_input_files("#picker", CLIPS / "train.opus")
        run(page, "Done")
        assert "take the train" in fields(page)[0][1]
        assert all("take the train" in output_of(page, tab, CLIPS) for tab in ("python", "curl"))
