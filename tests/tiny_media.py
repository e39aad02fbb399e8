"""Tiny random-weight checkpoints that see or hear, saved by transformers with their processors and templates."""

import contextlib
import functools
import importlib
import sys
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import tokenizers
import torch
import transformers
from transformers import AutoConfig

from tests.tiny import SIZES, randomize_vectors

TEXT = SIZES | {"num_hidden_layers": 3, "max_position_embeddings": 2048}
VIT = {"hidden_size": 60, "intermediate_size": 70, "num_hidden_layers": 3, "num_attention_heads": 3}
VIT |= {"image_size": 56, "patch_size": 7, "initializer_range": 0.08}
QWEN = {"depth": 3, "num_heads": 2, "patch_size": 4, "initializer_range": 0.08}
QWEN_3 = QWEN | {"hidden_size": 40, "intermediate_size": 50, "out_hidden_size": 96, "num_position_embeddings": 49}
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
QWEN_PARTS = {kind: f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")}


def picture(width, height, seed=0):
    """Smooth enough to survive resizing, and different everywhere."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BICUBIC)


def template(**parts):
    cases = "".join(f"{{% elif part.type == '{kind}' %}}{text}" for kind, text in parts.items())
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{% if part.type == 'text' %}}{{{{ part.text }}}}{cases}{{% endif %}}{{% endfor %}}{{% endif %}}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def tokenizer(special=(), **named):
    """A token for each byte, after three for padding and turns."""
    first = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = [*first, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    raw = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    raw.add_special_tokens([*first, *special, *named.values()])
    options = {"extra_special_tokens": named} if named else {}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=raw, pad_token=first[0], eos_token=first[2], **options)


def without_torchvision(module, name):
    """A class of transformers, from a module that imports torchvision."""
    importlib.import_module("transformers.image_processing_backends")
    names = (
        "torchvision",
        "torchvision.transforms",
        "torchvision.transforms.v2",
        "torchvision.transforms.v2.functional",
    )
    absent = [name for name in names if name not in sys.modules]
    sys.modules.update({name: mock.MagicMock() for name in absent})
    try:
        return getattr(importlib.import_module(f"transformers.models.{module}"), name)
    finally:
        for stub in absent:
            del sys.modules[stub]


def video_processor(family, name, **settings):
    """transformers' own, with Pillow and torch doing the few things that it asks of torchvision."""
    backend = importlib.import_module("transformers.image_processing_backends").TorchvisionBackend
    base = importlib.import_module("transformers.video_processing_utils").BaseVideoProcessor
    theirs = without_torchvision(f"{family}.video_processing_{family}", name)

    def resize(self, image, size, resample=None, **_):
        frames = (PIL.Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in image.flatten(0, -4))
        resized = np.stack([frame.resize((size.width, size.height), resample) for frame in frames])
        return torch.from_numpy(resized).permute(0, 3, 1, 2).unflatten(0, image.shape[:-3]).contiguous()

    def normalize(self, image, mean, std, **_):
        return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)

    methods = {"resize": resize, "normalize": normalize, "convert_to_rgb": lambda self, video: video}
    return type(name, (theirs, type("WithPillow", (base, backend), methods)), {})(**settings)


def processor(kind, *parts, **settings):
    """`kind` is a class of transformers, or its name."""
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return (getattr(transformers, kind) if isinstance(kind, str) else kind)(*parts, **settings)


def ids(tokens, **keys):
    return {key: tokens.convert_tokens_to_ids(token) for key, token in keys.items()}


def qwen(family, vision, text=None):
    tokens, third = tokenizer(QWEN_TOKENS), family.startswith("qwen3")
    sizes = {"patch_size": 4, "size": {"shortest_edge": 24**2, "longest_edge": 90**2}}
    images = transformers.Qwen2VLImageProcessorPil(**sizes, **({"image_mean": [0.5] * 3} if third else {}))
    if third:
        sizes["size"] = {"shortest_edge": 40**2, "longest_edge": 110**2}
        videos = video_processor("qwen3_vl", "Qwen3VLVideoProcessor", cap_pixels_per_frame=False, **sizes)
    else:
        videos = video_processor("qwen2_vl", "Qwen2VLVideoProcessor", cap_pixels_per_frame=False, **sizes)
    name = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}.get(family, "Qwen3VLProcessor")
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 4, 4] if third else [2, 4, 6]}
    text = TEXT | {"rope_parameters": rope} | ({"head_dim": 24} if third else {}) | (text or {})
    keys = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = {"vision_config": vision, "text_config": text} | ids(tokens, **dict(zip(keys, QWEN_TOKENS, strict=True)))
    return family, config, processor(name, images, tokens, videos, chat_template=template(**QWEN_PARTS))


def qwen3_5():
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
    text = {"rope_parameters": rope, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    return qwen("qwen3_5", QWEN_3, text | {"linear_num_value_heads": 4})


def gemma3():
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokens, images = tokenizer(**named), transformers.Gemma3ImageProcessorPil(size={"height": 56, "width": 56})
    text = TEXT | {"head_dim": 24, "sliding_window": 12, "query_pre_attn_scalar": 24}
    text["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    config = {"text_config": text, "vision_config": VIT, "mm_tokens_per_image": 16}
    config |= ids(tokens, **{f"{name}_index": token for name, token in named.items()})
    chat = template(image="<start_of_image>")
    return "gemma3", config, processor("Gemma3Processor", images, tokens, chat_template=chat, image_seq_length=16)


def gemma4(large=False):
    """As E2B, which also hears and clips its towers' values, or as 31B, which sees in both directions."""
    named = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    named |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokens, sizes = tokenizer(["<|video|>"], **named), {"patch_size": 4, "pooling_kernel_size": 2}
    text = TEXT | {"head_dim": 24, "global_head_dim": 32, "sliding_window": 12, "vocab_size_per_layer_input": 301}
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    text |= {"use_bidirectional_attention": "vision"} if large else {"num_kv_shared_layers": 2}
    text["hidden_size_per_layer_input"] = 0 if large else 10
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.08}
    vision = tower | sizes | {"intermediate_size": 40, "head_dim": 16, "num_key_value_heads": 2}
    vision |= {"position_embedding_size": 256, "standardize": large, "use_clipped_linears": not large}
    audio = None if large else tower | {"subsampling_conv_channels": [128, 4], "output_proj_dims": 48}
    config = {"text_config": text, "vision_config": vision, "audio_config": audio, "vision_soft_tokens_per_image": 70}
    config |= ids(tokens, image_token_id="<|image|>", video_token_id="<|video|>", audio_token_id="<|audio|>")
    parts = (
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessorPil(max_soft_tokens=70, **sizes),
    )
    videos = video_processor("qwen2_vl", "Qwen2VLVideoProcessor")  # never used
    chat = template(image="<|image|>", audio="<|audio|>")
    return "gemma4", config, processor("Gemma4Processor", *parts, tokens, videos, chat_template=chat)


def gemma4_unified():
    _, config, like = gemma4(large=True)
    merge = without_torchvision("gemma4_unified.image_processing_gemma4_unified", "patches_merge")

    class Gemma4UnifiedImageProcessorPil(transformers.Gemma4ImageProcessorPil):
        """transformers has only one on torchvision, which is Gemma 4's and then this."""

        def _preprocess(self, *images, **options):
            found = super()._preprocess(*images, **options)
            keys, pictures = ("pixel_values", "image_position_ids"), []
            for count, *pair in zip(found["num_soft_tokens_per_image"], *(found[key] for key in keys), strict=True):
                merged = merge(*(torch.as_tensor(one)[None, : 4 * count] for one in pair), int(count))
                pictures.append([torch.nn.functional.pad(one, (0, 0, 0, 70 - count), value=-1) for one in merged])
            found.update(zip(keys, map(torch.cat, zip(*pictures, strict=True)), strict=True))
            return found

    sizes = {"patch_size": 4, "pooling_kernel_size": 2}
    config["vision_config"] = sizes | {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70}
    config["audio_config"] = {"audio_embed_dim": 640}
    config["text_config"]["sliding_window"] = 75  # longer than a picture, as published
    del config["text_config"]["hidden_size_per_layer_input"], config["text_config"]["vocab_size_per_layer_input"]
    parts = (
        transformers.Gemma4UnifiedAudioFeatureExtractor(),
        Gemma4UnifiedImageProcessorPil(max_soft_tokens=70, **sizes),
    )
    kind = without_torchvision("gemma4_unified.processing_gemma4_unified", "Gemma4UnifiedProcessor")
    theirs = processor(kind, *parts, like.tokenizer, like.video_processor, chat_template=like.chat_template)
    return "gemma4_unified", config, theirs


def llava(images=None, encoder="clip_vision_model", strategy="default", **config):
    tokens, sizes = tokenizer(["<image>"]), {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    images = images(sizes) if images else transformers.CLIPImageProcessorPil(**sizes)
    config |= {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT | {"model_type": encoder}}
    config |= {"vision_feature_select_strategy": strategy, **ids(tokens, image_token_index="<image>")}
    settings = {"patch_size": 7, "vision_feature_select_strategy": strategy, "chat_template": template(image="<image>")}
    settings["num_additional_image_tokens"] = int(encoder == "clip_vision_model")
    return "llava", config, processor("LlavaProcessor", images, tokens, **settings)


def smolvlm(family="smolvlm"):
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    tokens = tokenizer(["<fake_token_around_image>", "<image>", "<global-img>", *cells])
    sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
    config = {"text_config": dict(TEXT), "vision_config": VIT, "scale_factor": 2, "pad_token_id": 0}
    config |= ids(tokens, image_token_id="<image>")
    settings = {"image_seq_len": 16, "chat_template": template(image="<image>")}
    if family == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(**sizes)
        return family, config, processor("Idefics3Processor", images, tokens, **settings)
    parts = transformers.SmolVLMImageProcessorPil(**sizes), tokens
    videos = video_processor("smolvlm", "SmolVLMVideoProcessor", **sizes)
    # It insists on num2words, which the tests' counts of frames can do without.
    importlib.import_module("transformers.models.smolvlm.processing_smolvlm").num2words = {5: "five"}.get
    return family, config, processor("SmolVLMProcessor", *parts, videos, **settings)


def pixtral(family, text):
    vision = VIT | {"model_type": "pixtral", "hidden_size": 64, "num_attention_heads": 4, "hidden_act": "silu"}
    config = {"text_config": TEXT | {"head_dim": 16} | text, "vision_config": vision}
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": 112}, patch_size=7)
    if family == "mistral3":
        kind, token = without_torchvision("pixtral.processing_pixtral", "PixtralProcessor"), "[IMG]"
        tokens = tokenizer([token, "[IMG_BREAK]", "[IMG_END]"])
    else:
        kind, token = "LightOnOcrProcessor", "<|image_pad|>"
        tokens = tokenizer(image_token=token, image_break_token="<|vision_pad|>", image_end_token="<|vision_end|>")
    settings = {"patch_size": 7, "spatial_merge_size": 2, "chat_template": template(image=token)}
    return family, config | ids(tokens, image_token_id=token), processor(kind, images, tokens, **settings)


def qwen2_audio():
    tokens = tokenizer(["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"])
    audio = {"d_model": 40, "encoder_attention_heads": 2, "encoder_ffn_dim": 50, "encoder_layers": 2}
    audio |= {"max_source_positions": 100, "initializer_range": 0.08, "model_type": "qwen2_audio_encoder"}
    config = {"text_config": TEXT | {"model_type": "qwen2"}, "audio_config": audio}
    features = transformers.WhisperFeatureExtractor(feature_size=128, chunk_length=2)
    theirs = processor("Qwen2AudioProcessor", features, tokens)  # with its own template
    return "qwen2_audio", config | ids(tokens, audio_token_index="<|AUDIO|>"), theirs


MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 32.0, "original_max_position_embeddings": 64}
MINISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
WINDOWED = {"hidden_size": 40, "intermediate_size": 50, "out_hidden_size": 96, "window_size": 24}
FAMILIES = {
    "idefics3": lambda: smolvlm("idefics3"),
    "smolvlm": smolvlm,
    "qwen2_vl": lambda: qwen("qwen2_vl", QWEN | {"embed_dim": 40, "hidden_size": 96, "mlp_ratio": 2}),
    "qwen2_5_vl": lambda: qwen("qwen2_5_vl", QWEN | WINDOWED | {"fullatt_block_indexes": [1], "tokens_per_second": 9}),
    "qwen3_vl": lambda: qwen("qwen3_vl", QWEN_3 | {"deepstack_visual_indexes": [0, 2]}),
    "qwen3_5": qwen3_5,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4-large": lambda: gemma4(large=True),
    "gemma4_unified": gemma4_unified,
    "llava": llava,
    "llava-padded": lambda: llava(
        lambda sizes: transformers.LlavaImageProcessorPil(do_pad=True, **sizes),
        strategy="full",
        vision_feature_layer=[0, -2],
        multimodal_projector_bias=False,
    ),
    "llava-siglip": lambda: llava(
        lambda _: transformers.SiglipImageProcessorPil(size={"height": 56, "width": 56}),
        "siglip_vision_model",
        "full",
        vision_feature_layer=-1,
    ),
    "mistral3": lambda: pixtral("mistral3", {"model_type": "ministral3", "rope_parameters": MINISTRAL_ROPE}),
    "lighton_ocr": lambda: pixtral("lighton_ocr", {"model_type": "qwen3"}),
    "qwen2_audio": qwen2_audio,
}
SEEING = [name for name in FAMILIES if name != "qwen2_audio"]
WATCHING = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]


def save(folder, family, config, theirs, **saving):
    """The module, which is saved beside its processor."""
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText
    if family == "qwen2_audio":
        kind = transformers.AutoModelForSeq2SeqLM
    model = randomize_vectors(kind.from_config(AutoConfig.for_model(family, **config)))
    with contextlib.suppress(AttributeError):  # Gemma's starts as zeros
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.1)
    for name, tensor in model.state_dict().items():  # Gemma 4's, which start as constants
        if name.endswith(("put_min", "put_max")):
            tensor.uniform_(0.5, 1.5).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("position_embedding_table", "pos_embedding", "std_bias", "std_scale")):
            tensor.normal_()
    model.save_pretrained(folder, **saving)
    theirs.save_pretrained(folder)
    return model


def film(path, width, height, count, rate=2):
    """Writes a lossless video, and returns what transformers' processor takes for it."""
    import av

    frames = np.stack([picture(width, height, seed) for seed in range(count)])
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", rate=rate, width=width, height=height, pix_fmt="rgb24")
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    facts = {"total_num_frames": count, "fps": rate, "duration": count / rate, "frames_indices": list(range(count))}
    return {"videos": [frames], "video_metadata": [facts], "do_sample_frames": False}


def noise(seconds, seed=0):
    """At 16 kHz, and exact in 16 bits."""
    steps = np.arange(round(seconds * 16000))
    wave = np.sin(steps**1.3 / 90) * 6000 + np.random.default_rng(seed).normal(0, 900, len(steps))
    return (wave.round() / 32768).astype(np.float32)


@functools.cache
def built(name, root):
    """A family's folder, module and processor."""
    family, config, theirs = FAMILIES[name]()
    return root / name, save(root / name, family, config, theirs), theirs


def their_inputs(theirs, parts, **media):
    """For one user turn, whose parts are text or the name of a kind of media."""
    content = [
        {"type": part} if part in ("image", "video", "audio") else {"type": "text", "text": part} for part in parts
    ]
    template = theirs.chat_template.replace("<image>", "<image>{% elif part.type == 'video' %}<video>")
    messages = [{"role": "user", "content": content}]
    text = theirs.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
    return theirs(text=[text], return_tensors="pt", **media)


def assert_chats_alike(llm, ours, model, inputs):
    """As long a prompt, then the same eight tokens with the same log-probabilities."""
    reply = llm.chat(ours, max_tokens=8, temperature=0, ignore_eos=True, logprobs=True)
    prompt = inputs["input_ids"][0].tolist()
    assert reply.usage.prompt_tokens == len(prompt)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    theirs = model.generate(**inputs, max_new_tokens=8, **options)
    tokens = theirs.sequences[0, len(prompt) :]
    assert reply.token_ids == tokens.tolist()
    expected = torch.cat(theirs.logits).log_softmax(-1)[range(8), tokens]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected.tolist(), abs=2e-3)
