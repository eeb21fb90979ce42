"""The SavedModel message, with its signatures and object graphs."""

import formats.protos.graph  # noqa: F401 (defines the messages that these contain)
from formats.protos.schema import define

_SYNCHRONIZATIONS = ("AUTO", "NONE", "ON_WRITE", "ON_READ")
_AGGREGATIONS = ("NONE", "SUM", "MEAN", "ONLY_FIRST_REPLICA")

# Under its usual name, because text format spells out what an Any holds only in a message called that.
define("any", {"Any": [("type_url", 1, "string"), ("value", 2, "bytes")]}, package="google.protobuf")

_classes = define(
    "structures",
    {
        "NoneValue": [],
        "TensorSpecProto": [
            ("name", 1, "string"),
            ("shape", 2, "TensorShapeProto"),
            ("dtype", 3, "DataType"),
        ],
        "BoundedTensorSpecProto": [
            ("name", 1, "string"),
            ("shape", 2, "TensorShapeProto"),
            ("dtype", 3, "DataType"),
            ("minimum", 4, "TensorProto"),
            ("maximum", 5, "TensorProto"),
        ],
        "TypeSpecProto": [
            ("type_spec_class", 1, "TypeSpecClass"),
            ("type_state", 2, "StructuredValue"),
            ("type_spec_class_name", 3, "string"),
            ("num_flat_components", 4, "int32"),
        ],
        "SequenceValue": [("values", 1, "StructuredValue[]")],
        "DictValue": [("fields", 1, "string->StructuredValue")],
        "PairValue": [("key", 1, "string"), ("value", 2, "StructuredValue")],
        "NamedTupleValue": [("name", 1, "string"), ("values", 2, "PairValue[]")],
        "StructuredValue": [
            ("none_value", 1, "NoneValue", "kind"),
            ("float64_value", 11, "double", "kind"),
            ("int64_value", 12, "sint64", "kind"),
            ("string_value", 13, "string", "kind"),
            ("bool_value", 14, "bool", "kind"),
            ("tensor_shape_value", 31, "TensorShapeProto", "kind"),
            ("tensor_dtype_value", 32, "DataType", "kind"),
            ("tensor_spec_value", 33, "TensorSpecProto", "kind"),
            ("type_spec_value", 34, "TypeSpecProto", "kind"),
            ("bounded_tensor_spec_value", 35, "BoundedTensorSpecProto", "kind"),
            ("list_value", 51, "SequenceValue", "kind"),
            ("tuple_value", 52, "SequenceValue", "kind"),
            ("dict_value", 53, "DictValue", "kind"),
            ("named_tuple_value", 54, "NamedTupleValue", "kind"),
            ("tensor_value", 55, "TensorProto", "kind"),
            ("numpy_value", 56, "TensorProto", "kind"),
        ],
    },
    enums={
        "TypeSpecClass": {
            "UNKNOWN": 0,
            "SPARSE_TENSOR_SPEC": 1,
            "INDEXED_SLICES_SPEC": 2,
            "RAGGED_TENSOR_SPEC": 3,
            "TENSOR_ARRAY_SPEC": 4,
            "DATA_DATASET_SPEC": 5,
            "DATA_ITERATOR_SPEC": 6,
            "OPTIONAL_SPEC": 7,
            "PER_REPLICA_SPEC": 8,
            "VARIABLE_SPEC": 9,
            "ROW_PARTITION_SPEC": 10,
            "REGISTERED_TYPE_SPEC": 12,
            "EXTENSION_TYPE_SPEC": 13,
        }
    },
)
_classes |= define(
    "objects",
    {
        "ObjectReference": [("node_id", 1, "int32"), ("local_name", 2, "string")],
        "SlotVariableReference": [
            ("original_variable_node_id", 1, "int32"),
            ("slot_name", 2, "string"),
            ("slot_variable_node_id", 3, "int32"),
        ],
        "SerializedTensor": [
            ("name", 1, "string"),
            ("full_name", 2, "string"),
            ("checkpoint_key", 3, "string"),
        ],
        "OptionalBool": [("value", 1, "bool")],
        "TrackableObject": [
            ("children", 1, "ObjectReference[]"),
            ("attributes", 2, "SerializedTensor[]"),
            ("slot_variables", 3, "SlotVariableReference[]"),
            ("has_checkpoint_values", 5, "OptionalBool"),
        ],
        "TrackableObjectGraph": [("nodes", 1, "TrackableObject[]")],
        "FunctionSpec": [
            ("fullargspec", 1, "StructuredValue"),
            ("is_method", 2, "bool"),
            ("input_signature", 5, "StructuredValue"),
            ("jit_compile", 6, "JitCompile"),
        ],
        "SavedUserObject": [
            ("identifier", 1, "string"),
            ("version", 2, "VersionDef"),
            ("metadata", 3, "string"),
        ],
        "SavedAsset": [("asset_file_def_index", 1, "int32")],
        "SavedFunction": [("concrete_functions", 1, "string[]"), ("function_spec", 2, "FunctionSpec")],
        "SavedVariable": [
            ("dtype", 1, "DataType"),
            ("shape", 2, "TensorShapeProto"),
            ("trainable", 3, "bool"),
            ("synchronization", 4, "VariableSynchronization"),
            ("aggregation", 5, "VariableAggregation"),
            ("name", 6, "string"),
            ("device", 7, "string"),
            ("experimental_distributed_variable_components", 8, "SavedVariable[]"),
        ],
        "SavedBareConcreteFunction": [
            ("concrete_function_name", 1, "string"),
            ("argument_keywords", 2, "string[]"),
            ("allowed_positional_arguments", 3, "int64"),
            ("function_spec", 4, "FunctionSpec"),
        ],
        "SavedConstant": [("operation", 1, "string")],
        "SavedResource": [("device", 1, "string")],
        "CapturedTensor": [("name", 1, "string"), ("concrete_function", 2, "string")],
        "SaveableObject": [("save_function", 2, "int32"), ("restore_function", 3, "int32")],
        "SavedObject": [
            ("children", 1, "ObjectReference[]"),
            ("slot_variables", 3, "SlotVariableReference[]"),
            ("user_object", 4, "SavedUserObject", "kind"),
            ("asset", 5, "SavedAsset", "kind"),
            ("function", 6, "SavedFunction", "kind"),
            ("variable", 7, "SavedVariable", "kind"),
            ("bare_concrete_function", 8, "SavedBareConcreteFunction", "kind"),
            ("constant", 9, "SavedConstant", "kind"),
            ("resource", 10, "SavedResource", "kind"),
            ("saveable_objects", 11, "string->SaveableObject"),
            ("captured_tensor", 12, "CapturedTensor", "kind"),
            ("registered_name", 13, "string"),
            ("serialized_user_proto", 14, "google.protobuf.Any"),
            ("dependencies", 15, "ObjectReference[]"),
            ("registered_saver", 16, "string"),
        ],
        "SavedConcreteFunction": [
            ("bound_inputs", 2, "int32[]"),
            ("canonicalized_input_signature", 3, "StructuredValue"),
            ("output_signature", 4, "StructuredValue"),
        ],
        "SavedObjectGraph": [
            ("nodes", 1, "SavedObject[]"),
            ("concrete_functions", 2, "string->SavedConcreteFunction"),
        ],
    },
    enums={
        "JitCompile": {"DEFAULT": 0, "ON": 1, "OFF": 2},
        "VariableSynchronization": {
            f"VARIABLE_SYNCHRONIZATION_{name}": number for number, name in enumerate(_SYNCHRONIZATIONS)
        },
        "VariableAggregation": {
            f"VARIABLE_AGGREGATION_{name}": number for number, name in enumerate(_AGGREGATIONS)
        },
    },
)
_classes |= define(
    "saved_model",
    {
        "MetaInfoDef": [
            ("meta_graph_version", 1, "string"),
            ("stripped_op_list", 2, "OpList"),
            ("any_info", 3, "google.protobuf.Any"),
            ("tags", 4, "string[]"),
            ("tensorflow_version", 5, "string"),
            ("tensorflow_git_version", 6, "string"),
            ("stripped_default_attrs", 7, "bool"),
            ("function_aliases", 8, "string->string"),
        ],
        "SaverDef": [
            ("filename_tensor_name", 1, "string"),
            ("save_tensor_name", 2, "string"),
            ("restore_op_name", 3, "string"),
            ("max_to_keep", 4, "int32"),
            ("sharded", 5, "bool"),
            ("keep_checkpoint_every_n_hours", 6, "float"),
            ("version", 7, "CheckpointFormatVersion"),
        ],
        "NodeList": [("value", 1, "string[]")],
        "CollectedBytes": [("value", 1, "bytes[]")],
        "CollectedIntegers": [("value", 1, "int64[]")],
        "CollectedFloats": [("value", 1, "float[]")],
        "CollectedMessages": [("value", 1, "google.protobuf.Any[]")],
        "CollectionDef": [
            ("node_list", 1, "NodeList", "kind"),
            ("bytes_list", 2, "CollectedBytes", "kind"),
            ("int64_list", 3, "CollectedIntegers", "kind"),
            ("float_list", 4, "CollectedFloats", "kind"),
            ("any_list", 5, "CollectedMessages", "kind"),
        ],
        "CooSparse": [
            ("values_tensor_name", 1, "string"),
            ("indices_tensor_name", 2, "string"),
            ("dense_shape_tensor_name", 3, "string"),
        ],
        "CompositeTensor": [("type_spec", 1, "TypeSpecProto"), ("components", 2, "TensorInfo[]")],
        "TensorInfo": [
            ("name", 1, "string", "encoding"),
            ("dtype", 2, "DataType"),
            ("tensor_shape", 3, "TensorShapeProto"),
            ("coo_sparse", 4, "CooSparse", "encoding"),
            ("composite_tensor", 5, "CompositeTensor", "encoding"),
        ],
        "SignatureDef": [
            ("inputs", 1, "string->TensorInfo"),
            ("outputs", 2, "string->TensorInfo"),
            ("method_name", 3, "string"),
            ("defaults", 4, "string->TensorProto"),
        ],
        "AssetFileDef": [("tensor_info", 1, "TensorInfo"), ("filename", 2, "string")],
        "MetaGraphDef": [
            ("meta_info_def", 1, "MetaInfoDef"),
            ("graph_def", 2, "GraphDef"),
            ("saver_def", 3, "SaverDef"),
            ("collection_def", 4, "string->CollectionDef"),
            ("signature_def", 5, "string->SignatureDef"),
            ("asset_file_def", 6, "AssetFileDef[]"),
            ("object_graph_def", 7, "SavedObjectGraph"),
        ],
        "SavedModel": [("saved_model_schema_version", 1, "int64"), ("meta_graphs", 2, "MetaGraphDef[]")],
        "SaveSliceInfoDef": [
            ("full_name", 1, "string"),
            ("full_shape", 2, "int64[]"),
            ("var_offset", 3, "int64[]"),
            ("var_shape", 4, "int64[]"),
        ],
        "VariableDef": [
            ("variable_name", 1, "string"),
            ("initializer_name", 2, "string"),
            ("snapshot_name", 3, "string"),
            ("save_slice_info_def", 4, "SaveSliceInfoDef"),
            ("is_resource", 5, "bool"),
            ("trainable", 7, "bool"),
        ],
    },
    enums={"CheckpointFormatVersion": {"LEGACY": 0, "V1": 1, "V2": 2}},
)

AssetFileDef = _classes["AssetFileDef"]
MetaGraphDef = _classes["MetaGraphDef"]
SavedModel = _classes["SavedModel"]
SavedObjectGraph = _classes["SavedObjectGraph"]
SignatureDef = _classes["SignatureDef"]
StructuredValue = _classes["StructuredValue"]
TensorInfo = _classes["TensorInfo"]
TrackableObjectGraph = _classes["TrackableObjectGraph"]
VariableDef = _classes["VariableDef"]
