"""Settings that each cloud's own tools follow and obstore does not read, as arguments for its clients.

`settings` are the cloud's variables that are not empty, without their prefix.
"""

import importlib.util
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from formats.errors import StorageError, UnsupportedError

_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def is_true(text: str | None) -> bool:
    return (text or "").lower() in ("1", "true", "on", "yes", "y")


def for_aws(settings: dict[str, str]) -> dict[str, Any]:
    """What `~/.aws` says, through boto3. Each of keys, region and endpoint yields to the environment's."""
    has_files = any(
        os.path.isfile(os.path.expanduser(os.environ.get(name, usual))) for name, usual in _AWS_FILES.items()
    )
    has_keys = "ACCESS_KEY_ID" in settings or is_true(settings.get("SKIP_SIGNATURE"))
    has_endpoint = not settings.keys().isdisjoint({"ENDPOINT", "ENDPOINT_URL", "ENDPOINT_URL_S3"})
    has_region = "REGION" in settings or "DEFAULT_REGION" in settings
    if not (has_files or "PROFILE" in settings) or (has_keys and has_region and has_endpoint):
        return {}
    if importlib.util.find_spec("boto3") is None:
        if "PROFILE" in settings and not has_keys:
            raise UnsupportedError("AWS_PROFILE needs boto3. Install it, or set AWS_ACCESS_KEY_ID instead.")
        return {}
    import boto3
    import botocore.configprovider
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    arguments: dict[str, Any] = {}
    try:
        session = botocore.session.get_session()
        profile = session.get_scoped_config()
        endpoints = botocore.configprovider.ConfiguredEndpointProvider(session.full_config, profile, "s3")
        if not has_endpoint and (endpoint := endpoints.provide()):
            arguments["endpoint"] = endpoint
        if not has_region and "region" in profile:
            arguments["region"] = profile["region"]
        if not has_keys:
            # boto3 renews credentials when they have 10 to 15 minutes left, so ours must not last longer.
            lifetime = timedelta(minutes=10)
            provider = Boto3CredentialProvider(boto3.Session(botocore_session=session), ttl=lifetime)
            provider.config.pop("region", None)  # boto3 would put the profile's before AWS_REGION
            arguments["credential_provider"] = provider
    except Exception as error:
        if not has_keys:
            name = settings.get("PROFILE", "default")
            problem = f"the AWS profile {name!r} gives no credentials ({type(error).__name__})."
            raise StorageError(problem) from None
    return arguments


def for_google(settings: dict[str, str]) -> dict[str, Any]:
    """obstore knows a service account's and a user's credentials. google-auth reads the other kinds."""
    if not settings.keys().isdisjoint({"BEARER_TOKEN", "SERVICE_ACCOUNT", "SERVICE_ACCOUNT_KEY"}):
        return {}
    usual = "~/.config/gcloud/application_default_credentials.json"
    path = os.path.expanduser(settings.get("APPLICATION_CREDENTIALS", usual))
    try:
        kind = json.loads(Path(path).read_bytes())["type"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # obstore reports it, if the file was needed
    if kind in ("service_account", "authorized_user") or is_true(settings.get("SKIP_SIGNATURE")):
        return {}
    try:
        import google.auth
        from obstore.auth.google import GoogleCredentialProvider

        found, _ = google.auth.default(scopes=[_GOOGLE_SCOPE])
        return {"credential_provider": GoogleCredentialProvider(found)}
    except ImportError:
        problem = (
            f"credentials of type {kind!r:.50} need google-auth. Run: pip install 'google-auth[requests]'"
        )
        raise UnsupportedError(problem) from None
    except Exception as error:
        raise StorageError(
            f"Google's credentials file gives no credentials ({type(error).__name__})."
        ) from None


def for_azure(settings: dict[str, str]) -> dict[str, Any]:
    """The parts of AZURE_STORAGE_CONNECTION_STRING, unless the account is named apart from it."""
    if "STORAGE_ACCOUNT_NAME" in settings:
        return {}
    parts = (part.strip().partition("=") for part in settings.get("STORAGE_CONNECTION_STRING", "").split(";"))
    fields = {name.lower(): value for name, _, value in parts}
    account, suffix = fields.get("accountname"), fields.get("endpointsuffix")
    endpoint = fields.get("blobendpoint") or (account and suffix and f"https://{account}.blob.{suffix}")
    arguments = {
        "account_name": account or (endpoint and "unnamed"),  # only a key's signature uses the name
        "account_key": fields.get("accountkey"),
        "sas_key": fields.get("sharedaccesssignature"),
        "endpoint": endpoint,
    }
    return {name: value for name, value in arguments.items() if value}
