"""The codec of TensorFlow Serving's REST API."""

from dataclasses import dataclass

from savedmodel.errors import InputError
from savedmodel.service.inference import bodies, classify, predict
from savedmodel.service.inference.codec import Decoded
from savedmodel.service.inference.signatures import Signatures

METHODS = {"predict": predict.predict, "classify": classify.classify, "regress": classify.regress}


@dataclass(frozen=True)
class RestCodec:
    method: str
    is_gzip: bool = False

    def __call__(self, body: bytes, signatures: Signatures) -> Decoded:
        request = bodies.parse(bodies.gunzip(body) if self.is_gzip else body)
        if not isinstance(name := request.get("signature_name", ""), str):
            raise InputError("'signature_name' must be a string.")
        signature = signatures.find(name, self.method)
        return METHODS[self.method](signature, request)
