"""Stands in for your site's own login, and signs the tokens that the widget and the console send.

Whoever opens a link that app.py prints may be both the customer Ada and the supervisor Sam, in either shop.
Replace `customer` and `supervisor` with your own checks, and take SECRET from your environment.
"""

import hmac
import secrets
import time
from pathlib import Path

import jwt
from fastapi import Request

from hal_engine import User


def kept_secret(path: Path) -> str:
    """Make a secret at the first start and keep it, so that a restart signs nobody out."""
    path.touch(mode=0o600)
    if not path.read_text():
        path.write_text(secrets.token_hex(32))
    return path.read_text()


SECRET = kept_secret(Path(__file__).with_name(".secret"))
DEMO_KEY = hmac.new(SECRET.encode(), b"demo", "sha256").hexdigest()[:20]


def has_demo_key(request: Request) -> bool:
    given = request.query_params.get("key") or request.cookies.get("demo_key", "")
    return hmac.compare_digest(given.encode(), DEMO_KEY.encode())


def customer(request: Request, shop: str) -> User | None:
    return User("ada", tenant=shop, scopes=["customer"]) if has_demo_key(request) else None


def supervisor(request: Request, shop: str) -> User | None:
    return User("Sam", tenant=shop, scopes=["staff", "supervisor"]) if has_demo_key(request) else None


def token_for(user: User, hours: int) -> str:
    claims = {"sub": user.id, "shop": user.tenant, "scope": " ".join(user.scopes)}
    return jwt.encode(claims | {"exp": int(time.time()) + hours * 3600}, SECRET)
