"""The certificates that the server shows to new connections, which a reload reads again."""

import ssl

from formats.errors import CheckpointError
from restore.interface import off_loop
from savedmodel.service.config.server import ssl_context
from savedmodel.service.logs import log
from savedmodel.service.settings import Settings, Tls


class Certificates:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.http, self.grpc = self._read()
        self.error: CheckpointError | None = None
        """Why the files, as they were last read, are not in use."""

    async def reload(self) -> None:
        """Files that are not valid, as in the middle of a renewal, leave the old certificates in use."""
        try:
            self.http, self.grpc = await off_loop(self._read, may_block=True)
            self.error = None
        except CheckpointError as error:
            log.error(
                "the certificates stay as they were: %s", str(error), extra={"event": "bad-certificate"}
            )
            self.error = error

    def _read(self) -> tuple[ssl.SSLContext | None, Tls | None]:
        files, grpc = self._settings.tls, self._settings.grpc
        return ssl_context(files) if files else None, grpc.read_tls() if grpc and grpc.read_tls else None
