import numpy as np
import PIL.Image
import torch
import transformers

import slidefree
import slidefree.pipelines
from tests.support import fluorescence_scene, he_scene, texture


def test_the_stock_feature_pipeline_gives_our_features(encoder):
    tile = he_scene((64, 64))
    ours = slidefree.SimplerModel.from_pretrained(encoder)(
        **slidefree.SimplerImageProcessor.from_pretrained(encoder)(tile)
    )

    stock = transformers.pipeline("image-feature-extraction", model=str(encoder))(PIL.Image.fromarray(tile), pool=True)

    np.testing.assert_allclose(stock, ours.pooler_output.detach(), atol=0.02)


def test_our_pipelines_keep_16_bits(encoder, stainer):
    glow, phase = np.uint16(4000 * fluorescence_scene()), np.uint16(3000 + 500 * texture((40, 50)))
    embedding = transformers.pipeline("slide-feature-extraction", model=str(encoder))
    staining = transformers.pipeline("virtual-staining", model=str(stainer), trust_remote_code=False)

    features, stains = (
        embedding(PIL.Image.fromarray(glow), mpp=0.5).features,
        staining([phase, PIL.Image.fromarray(phase)]),
    )

    np.testing.assert_array_equal(features, slidefree.embed(glow, model=encoder, mpp=0.5).features)
    np.testing.assert_array_equal(stains, [slidefree.stain(phase, model=stainer)] * 2)


def test_trainer_fine_tunes_simpler_as_any_vit(encoder, tmp_path):
    model, report = transformers.AutoModelForImageClassification.from_pretrained(encoder, output_loading_info=True)
    torch.manual_seed(0)
    rows = [{"pixel_values": torch.randn(3, 32, 32) + i % 2, "labels": i % 2} for i in range(32)]
    settings = transformers.TrainingArguments(
        tmp_path, learning_rate=3e-3, use_cpu=True, save_strategy="no", report_to=[]
    )
    trainer = transformers.Trainer(model, settings, train_dataset=rows[:24])

    trainer.train()

    assert {key.split(".")[0] for key in report["missing_keys"]} == {"classifier"}
    assert trainer.predict(rows[24:]).predictions.argmax(1).tolist() == [0, 1] * 4
