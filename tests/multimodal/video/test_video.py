import io
from dataclasses import replace

import av
import numpy as np
import PIL.Image
import pytest

from tests.multimodal.samples import distance, movie, number_of, numbered, photo, recording, saved, tone
from treadle_multimodal import MediaPolicy, Sound, load
from treadle_multimodal.video import movie as reader
from treadle_multimodal.video.frames import sample_frames
from treadle_types.errors import MediaError, RequestError
from treadle_types.media import Media, Video

KINDS = [
    ("mp4", "libx264"),
    ("mov", "mjpeg"),
    ("matroska", "libx264"),
    ("webm", "libvpx-vp9"),
    ("avi", "mpeg4"),
    ("avi", "libx264"),
    ("mpegts", "libx264"),
    ("flv", "flv"),
    ("asf", "wmv2"),
    ("h264", "libx264"),
]


def sample(source, fps=None, frames=None, **policy):
    return sample_frames(load(Video(source, fps=fps), MediaPolicy(**policy)), fps, frames, 1.0, 64)


def shown(clip):
    return [number_of(frame) for frame in clip.frames()]


@pytest.mark.parametrize(("format", "codec"), KINDS)
def test_the_frame_at_each_time_is_the_one_shown_then(format, codec):
    data = movie(60, format, codec)
    clip = sample(data, fps=0.8)
    assert shown(clip) == [0, 12, 25, 37, 50] and not clip.damaged()
    assert clip.times == pytest.approx([0, 1.2, 2.5, 3.7, 5]) and clip.duration == pytest.approx(6, abs=0.01)
    assert shown(sample(data, frames=3)) == [0, 29, 59]
    assert shown(sample(data, frames=1000)) == shown(sample(data, fps=1000)) == list(range(60))


def test_the_usual_sampling_is_spread_over_the_whole():
    assert shown(sample(movie(40))) == [0, 13, 26, 39]
    assert len(sample(movie(200, rate=1)).times) == 64
    assert shown(sample(movie(40), fps=5, frames=2)) == [0, 38]


def test_times_are_true_when_the_rate_varies():
    times = [0, 0.04, 0.08, 0.12, 3.5, 3.54, 9.0, 9.04]
    clip = sample(movie(8, "matroska", times=times, rate=25), fps=0.5)
    assert (shown(clip), clip.times) == ([0, 3, 5], pytest.approx([0, 0.12, 3.54]))
    assert len(sample(movie(8, times=times, rate=25), frames=6).times) == 6


def test_frames_far_apart_are_found_by_seeking(monkeypatch):
    clip, count, decode = sample(movie(250), frames=3), 0, reader._decode

    def counted(packets):
        nonlocal count
        for frame in decode(packets):
            count += 1
            yield frame

    monkeypatch.setattr(reader, "_decode", counted)
    assert shown(clip) == [0, 124, 249] and count < 25


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright(degrees, mirrored):
    upright = photo().rotate(degrees, expand=True)
    upright = upright.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else upright
    clip = sample(movie([np.asarray(photo())] * 2, turn=(degrees, mirrored)))
    assert (clip.width, clip.height) == upright.size
    assert distance(np.asarray(next(clip.frames())), upright) < 7


@pytest.mark.parametrize(("codec", "lost"), [("mjpeg", 10), ("libx264", 10), ("libx264", 8), ("libx264", 0)])
def test_the_nearest_good_frame_stands_in_for_a_damaged_one(codec, lost):
    data = bytearray(movie(30, "mov", codec, bf="0"))
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux(video=0))[lost]
    data[packet.pos : packet.pos + packet.size] = b"\x55" * packet.size
    clip = sample(bytes(data), fps=5)
    numbers = shown(clip)
    assert len(numbers) == 15 and numbers[8:] == list(range(16, 30, 2))
    assert pytest.approx(lost / 10) in clip.damaged() and 0 < abs(numbers[lost // 2] - lost) <= 8


def test_damage_to_a_frame_that_the_chosen_ones_build_on_is_told():
    data = bytearray(movie(30, "mov", bf="0"))
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux(video=0))[9]
    data[packet.pos : packet.pos + packet.size] = b"\x55" * packet.size
    clip = sample(bytes(data), fps=1)
    assert len(shown(clip)) == 3 and clip.damaged() == [1]


@pytest.mark.parametrize("format", ["mp4", "mpegts"])
@pytest.mark.parametrize(
    ("codec", "own"), [("libx264", {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}), ("mpeg2video", {"bf": "2"})]
)
def test_seeking_into_an_open_group_of_frames_is_not_damage(format, codec, own):
    clip = sample(movie(100, format, codec, rate=25, **own), frames=10)
    assert shown(clip) == list(range(0, 100, 11)) and not clip.damaged()


def test_seeking_in_a_program_stream_is_not_damage():
    noise = np.random.default_rng(0).integers(-50, 51, (60, 144, 176, 3))
    frames = [np.uint8(np.clip(numbered(number, 176, 144) + noise[number], 0, 255)) for number in range(60)]
    whole = load(Video(movie(frames, "mpeg", "mpeg2video", rate=25)))
    for number in range(60):
        clip = replace(whole, times=[whole.times[number]])
        assert shown(clip) == [number] and not clip.damaged()


def test_transparency_lies_on_white():
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        stream = container.add_stream("qtrle", 1, width=16, height=8, pix_fmt="argb")
        pixels = np.zeros((8, 16, 4), np.uint8)
        pixels[:, 8:] = 200, 0, 0, 255
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")), *stream.encode()])
    (frame,) = sample(file).frames()
    assert (frame.getpixel((0, 0)), frame.getpixel((15, 0))) == ((255, 255, 255), (200, 0, 0))


def test_an_empty_track_is_no_soundtrack():
    with av.open(file := io.BytesIO(), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", 1, width=64, height=48)
        container.add_stream("aac", 16000)
        container.mux([*stream.encode(av.VideoFrame(64, 48)), *stream.encode()])
    assert not sample(file).has_sound and sample(movie(5, sound=tone())).has_sound


def test_a_transport_stream_goes_on_after_a_long_gap():
    data = movie(40, "mpegts")
    middle = len(data) // 376 * 188
    assert shown(sample(data[:middle] + bytes(188 * 2000) + data[middle:], frames=2)) == [0, 39]


def test_what_a_camera_appends_is_not_truncation():
    assert shown(sample(movie(3) + b"\x7f\0\0\0junk and more", frames=3)) == [0, 1, 2]


def test_frames_that_look_alike_can_be_dropped():
    rng = np.random.default_rng(0)
    slides = [np.asarray(photo(640, 480)).copy() for _ in range(3)]
    slides[1][200:212, 300:308] = 255 - slides[1][200, 300]  # one character more
    slides[2][:] = numbered(5, 640, 480)
    noisy = [np.uint8((slides[index // 3] + rng.normal(0, 3, (480, 640, 3))).clip(0, 255)) for index in range(9)]
    assert sample(movie(noisy, rate=1, preset="ultrafast")).distinct().times == [0, 3, 6]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_is_a_video(format):
    first, *rest = (PIL.Image.fromarray(numbered(number)) for number in (1, 2, 3))
    clip = sample(saved(first, format, save_all=True, append_images=rest, duration=[500, 2000, 500]), fps=1)
    assert (shown(clip), clip.times, clip.duration) == ([1, 2], (0, 0.5), 3)


def test_frames_in_memory():
    frames = [numbered(number) for number in range(4)]
    for source in (frames, np.stack(frames), [PIL.Image.fromarray(frame) for frame in frames]):
        clip = sample(source, fps=2)
        assert (shown(clip), clip.times) == ([0, 1, 2, 3], (0, 0.5, 1, 1.5))
    assert shown(sample(frames)) == [0, 1, 2, 3]
    with pytest.raises(MediaError, match="a list of pictures"):
        load(Video(frames[0]))


def test_frames_as_pictures_in_any_order():
    pictures = sample(movie(40)).pictures()
    assert [number_of(pictures[place].decode()) for place in (0, 1, 3, 2, 2)] == [0, 13, 39, 26, 26]


def test_a_container_is_audio_when_it_has_no_frames():
    sound = recording(tone(), "mp4", "aac")
    assert isinstance(load(Media(sound)), Sound) and load(Media(movie(10, sound=tone()))).has_sound
    with pytest.raises(MediaError, match="is audio, not a video"):
        load(Video(sound))


def test_limits():
    with pytest.raises(MediaError, match="30 frames, over the limit of 20"):
        sample(movie(), fps=10, max_pages=20)
    with pytest.raises(MediaError, match="64x48, over the limit"):
        sample(movie(), max_pixels=1000)


def test_a_local_file_is_read_in_place_whatever_its_size(tmp_path):
    (path := tmp_path / "long.mp4").write_bytes(movie())
    clip = sample(path, frames=2, max_bytes=100)
    assert shown(clip) == [0, 29] and not clip.content.data
    path.write_bytes(movie(20))
    with pytest.raises(MediaError, match="changed while it was being read"):
        shown(clip)


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": float("nan")}, {"frames": 0}, {"frames": 1.5}, {"sound": 1}])
def test_bad_options(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        Video("a.mp4", **options)
