"""Runs the requests that a version carries for its warm-up, before it goes live."""

from formats.errors import CheckpointError
from savedmodel.errors import ExecutionError
from savedmodel.service.inference.image import ModelImage
from savedmodel.service.inference.pool import Pool
from savedmodel.service.inference.rest import RestCodec
from savedmodel.service.logs import log
from savedmodel.service.settings import Settings

WARMUP_FILE = "assets.extra/warmup.json"
_FOREIGN_WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"


async def run(pool: Pool, image: ModelImage, settings: Settings) -> None:
    path, files = image.parsed.path, image.parsed.files
    if _FOREIGN_WARMUP_FILE in files:
        notice = "%s: %s is not used. To warm up, put a :predict body in %s."
        log.warning(notice, path, _FOREIGN_WARMUP_FILE, WARMUP_FILE)
    if WARMUP_FILE in files:
        try:
            await pool.warm_up(
                image, RestCodec("predict", settings.like_tensorflow_serving), files[WARMUP_FILE]
            )
        except (CheckpointError, TimeoutError) as error:
            raise ExecutionError(f"the warm-up in {WARMUP_FILE} failed: {error}", path=path) from None
