"""Lays out each kind of media for one model within a token budget, with a notice for whatever is left out."""

from dataclasses import dataclass, field, replace
from functools import partial

from treadle.render.draft import Placeholder
from treadle.render.media.documents import CHARACTERS_PER_TOKEN, DocumentLayout, short_list
from treadle.render.media.slots import Pieces, PromptSlot, count_rows
from treadle.render.prompt import OpenedMedia
from treadle.types.media import wants_soundtrack
from treadle_multimodal import Clip, CompoundDocument, Content, EmbeddingRows, Page, Picture, Sound
from treadle_multimodal.audio.sound import audio_notices, read_sound
from treadle_multimodal.video.frames import sample_frames
from treadle_types.errors import MediaError
from treadle_types.media import Embedding, Media, Video

TRANSCRIBER_HINT = "give it a transcriber, such as openai/whisper-base"


@dataclass(eq=False)
class MediaLayout(DocumentLayout):
    """Lays out the media of one prompt."""

    _clips: list[Clip] = field(default_factory=list, init=False)
    _audio_files: list[Content] = field(default_factory=list, init=False)

    def notices(self) -> list[str]:
        """Describes what was left out. The list is complete only after frames and audio are decoded."""
        damage = [
            f"{clip.content.name} is damaged near {short_list([f'{time:.2f}' for time in times])} s;"
            " the nearest good frames stand in"
            for clip in self._clips
            if (times := clip.damaged())
        ]
        audio_problems = [notice for content in self._audio_files for notice in audio_notices(content)]
        return list(dict.fromkeys(self._notices + damage + audio_problems))

    def pieces(self, opened: OpenedMedia, available_tokens: int) -> Pieces:
        """Returns an item's text and embedding slots. Raises `MediaError` if it cannot be shown within its budget.

        `available_tokens` is what a document or video may take when its caller set no budget.
        """
        pieces = self._pieces(opened, available_tokens)
        if (budget := self._budget(opened.source)) and (tokens := self._count_tokens(pieces, budget)) > budget:
            raise MediaError(f"{opened.name} takes at least {tokens:,} tokens, over its budget of {budget:,}")
        return pieces

    def _pieces(self, opened: OpenedMedia, available_tokens: int) -> Pieces:
        """Lays out as much as fits in the item's budget, or else the smallest layout."""
        item, loaded = opened.source, opened.loaded
        if isinstance(loaded, str):
            return [loaded]
        if isinstance(loaded, EmbeddingRows):
            return [self._precomputed(item, loaded)]
        if isinstance(loaded, Clip):
            return self._video(item, loaded, opened.transcript, available_tokens)
        if isinstance(loaded, CompoundDocument):
            return self._compound(item, loaded, opened.contents, available_tokens)
        if isinstance(loaded, list):
            if opened.contents is not None:
                return self._read_text(loaded, opened.contents)
            self._notices += [notice for page in loaded if isinstance(page, Page) for notice in page.notices]
            if self._preprocessor.placeholder:
                return self._pages(item, loaded, available_tokens)
            return self._text_layer(loaded)
        self._audio_files.append(loaded.content)
        if opened.transcript is not None:
            return [f"Transcript of the recording:\n{opened.transcript}"]
        if not self._preprocessor.audio_placeholder:
            raise MediaError(f"{opened.name} is audio, and {self.model} cannot hear; {TRANSCRIBER_HINT}")
        return self._channels(item, loaded)

    def _video(self, item: Media, clip: Clip, transcript: str | None, available_tokens: int) -> Pieces:
        """A video's frames, followed by its soundtrack or the transcript of that."""
        name, family = clip.content.name, self._preprocessor
        soundtrack: Pieces = [] if transcript is None else [f"Transcript of the soundtrack:\n{transcript}"]
        if transcript is None and wants_soundtrack(item, clip):
            if family.audio_placeholder:
                soundtrack = self._channels(item, read_sound(clip.content, self.policy))
            else:
                self._notices.append(f"{self.model} cannot hear the soundtrack of {name}; {TRANSCRIBER_HINT}")
        if soundtrack:
            self._audio_files.append(clip.content)
        if family.placeholder or family.video_placeholder:
            if budget := self._budget(item):
                budget = max(budget - self._count_tokens(soundtrack, budget), 1)
            available_tokens -= count_rows(soundtrack) + len(transcript or "") // CHARACTERS_PER_TOKEN
            return self._frames(item, clip, budget, available_tokens) + soundtrack
        if not soundtrack:
            hint = f"; to use its soundtrack, {TRANSCRIBER_HINT}" if clip.has_sound else ""
            raise MediaError(f"{name} is a video, and {self.model} {self._supported_inputs}{hint}")
        self._notices.append(f"{self.model} cannot see the frames of {name}, and has only its soundtrack")
        return soundtrack

    def _frames(self, item: Media, whole: Clip, budget: int | None, available_tokens: int) -> Pieces:
        """Chooses frames, and drops some evenly until they fit."""
        fps, frames = self._options.sampling(item)
        clip = sample_frames(
            self._options.capped(whole), fps, frames, self._preprocessor.fps, self._preprocessor.max_frames
        )
        if isinstance(item, Video) and item.distinct:
            clip = clip.distinct()
        # An explicit fps or frame count is reduced to fit the caller's budget, but never to fit the context.
        budgets = budget, None if fps or frames else max(available_tokens, 1)
        budget, chosen = min(filter(None, budgets), default=None), clip
        pieces = self._clip(clip, self._options.detail(item), budget)
        while budget and (tokens := self._count_tokens(pieces, budget)) > budget and len(clip.times) > 1:
            clip = chosen.spread(max(len(clip.times) * budget // tokens, 1))
            pieces = self._clip(clip, self._options.detail(item), budget)
        if clip is not chosen:
            shown = f"{len(clip.times)} of the {len(chosen.times)} frames chosen from {clip.content.name}"
            self._notices.append(f"only {shown} fit in {'its budget' if budget == budgets[0] else 'the context'}")
        self._clips.append(clip)
        return pieces

    def _clip(self, clip: Clip, detail: str, budget: int | None) -> Pieces:
        family = self._preprocessor
        if not family.video_placeholder:
            labels = [f"Frame at {int(time // 60)}:{time % 60:04.1f}:" for time in clip.times]
            budget = budget and max(budget - self._count_tokens(labels, budget), 1)
            slots = self._pictures(clip.pictures(), "high" if detail == "high" else "low", budget)
            return [piece for pair in zip(labels, slots, strict=True) for piece in pair]
        plan = family.plan_video(clip, detail, budget)
        placeholder = Placeholder(family.video_placeholder, "text" if family.video_as_text else "video")
        identity = f"{clip.content.digest} {clip.times} {clip.width}x{clip.height}"
        return [PromptSlot(placeholder, plan, identity, partial(family.video_tensors, clip, plan))]

    def _channels(self, item: Media, sound: Sound) -> Pieces:
        """A recording as one slot, or as a labelled slot for each named channel."""
        names = getattr(item, "channels", None)
        if getattr(item, "language", None):
            self._notices.append(f"{self.model} hears {sound.content.name} itself, and takes no language for it")
        if names and len(names) != sound.channels:
            raise MediaError(f"{sound.content.name} has {sound.channels} channels, and {len(names)} are named")
        if not names:
            return [self._sound(sound)]
        pieces: Pieces = []
        for channel, name in sound.speakers(names).items():
            pieces += [f"{name}:"] if name else []
            pieces.append(self._sound(replace(sound, channel=channel)))
        return pieces

    def _sound(self, sound: Sound) -> PromptSlot:
        family, plan = self._preprocessor, self._preprocessor.plan_audio(sound)
        placeholder = Placeholder(family.audio_placeholder, "audio")
        identity = f"{sound.content.digest} {sound.channel}"
        return PromptSlot(placeholder, plan, identity, partial(family.audio_tensors, sound, plan))

    def _precomputed(self, item: Embedding, rows: EmbeddingRows) -> PromptSlot:
        """Finds the layout that has as many rows. With no size given, it must be the same for any shape."""
        family, name, count = self._preprocessor, rows.content.name, len(rows.values)
        if not family.placeholder:
            raise MediaError(f"{name} stands for a picture, and {self.model} {self._supported_inputs}")
        sizes = [tuple(item.size)] if item.size else [(1024, 1024), (1536, 512)]
        for detail in ("high", "auto", "low") if item.detail == "auto" else (item.detail,):
            plans = [family.plan(Picture(Content(name), 0, width, height), detail) for width, height in sizes]
            slot = PromptSlot(
                Placeholder(family.placeholder), plans[0], f"rows {rows.content.digest}", dict, rows.values
            )
            if slot.rows == count and all(plan.text == slot.plan.text for plan in plans):
                return slot
        picture = "a picture of {}x{}".format(*item.size) if item.size else "every picture; give its picture's size"
        raise MediaError(f"{name} has {count:,} rows, which is not what {self.model} makes of {picture}")
