"""`tf.train.Example`, a record of named lists of bytes, floats or integers, and `SequenceExample`."""

from formats.protos.schema import define

_classes = define(
    "example",
    {
        "BytesList": [("value", 1, "bytes[]")],
        "FloatList": [("value", 1, "float[]")],
        "Int64List": [("value", 1, "int64[]")],
        "Feature": [
            ("bytes_list", 1, "BytesList", "kind"),
            ("float_list", 2, "FloatList", "kind"),
            ("int64_list", 3, "Int64List", "kind"),
        ],
        "Features": [("feature", 1, "string->Feature")],
        "Example": [("features", 1, "Features")],
        "FeatureList": [("feature", 1, "Feature[]")],
        "FeatureLists": [("feature_list", 1, "string->FeatureList")],
        "SequenceExample": [("context", 1, "Features"), ("feature_lists", 2, "FeatureLists")],
    },
)
Example, SequenceExample = _classes["Example"], _classes["SequenceExample"]
