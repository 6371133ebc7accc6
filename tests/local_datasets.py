"""Real TFDS datasets, with the names and features of WMT and CNN/DailyMail and made-up words."""

import tiny


def build(folder):
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    sources = tiny.sentences(40)
    targets = [" ".join(reversed(source.split())) for source in sources]
    summaries = tfds.features.FeaturesDict(
        {name: tfds.features.Text() for name in ("article", "highlights", "id", "publisher")}
    )
    sets = {
        ("wmt14_translate", "de-en", "1.0.0"): tfds.features.Translation(["de", "en"]),
        ("wmt16_translate", "ro-en", "1.0.0"): tfds.features.Translation(["ro", "en"]),
        ("cnn_dailymail", None, "3.4.0"): summaries,
    }
    for (name, config, version), features in sets.items():
        path = folder / name / (config or "") / version
        path.mkdir(parents=True)
        identity = tfds.core.DatasetIdentity(
            name, tfds.core.Version(version), str(path), "", config
        )
        info = tfds.core.DatasetInfo(builder=identity, features=features)
        writer = tfds.core.SequentialWriter(info, 100, file_format="array_record")
        examples = [
            {key: source if key in ("en", "article") else target for key in features}
            for source, target in zip(sources, targets, strict=True)
        ]
        writer.initialize_splits(["train", "test"])
        writer.add_examples({"train": examples, "test": examples})
        writer.close_all()
