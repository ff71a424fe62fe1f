"""Serves two shops' pages, and the assistant that hal.yaml describes: python app.py"""

import sys
from pathlib import Path
from string import Template
from typing import Literal

import accounts
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from orders import orders_of

from hal_engine import ConfigError, Engine, User, create_hal_engine, load_config

HERE = Path(__file__).parent
SHOPS = {"otter": "Otter Cycles", "heron": "Heron Books"}
Shop = Literal["otter", "heron"]

site = APIRouter()


def signed_in(user: User | None) -> User:
    if user is None:
        raise HTTPException(401, "Open a link that app.py printed.")
    return user


def with_login(request: Request, response: Response) -> Response:
    """Keep the key of a printed link in a cookie, as a login form would keep a session."""
    if accounts.has_demo_key(request):
        response.set_cookie("demo_key", accounts.DEMO_KEY, max_age=30 * 86_400, httponly=True)
    return response


@site.get("/")
def home() -> RedirectResponse:
    return RedirectResponse("/shops/otter")


@site.get("/shops/{shop}")
def shop_page(request: Request, shop: Shop) -> Response:
    template = Template((HERE / "shop.html").read_text(encoding="utf-8"))
    visitor = "customer" if accounts.customer(request, shop) else "guest"
    page = template.safe_substitute(shop=shop, name=SHOPS[shop], visitor=visitor)
    return with_login(request, HTMLResponse(page))


@site.get("/shops/{shop}/orders")
def orders(request: Request, shop: Shop) -> list[dict[str, object]]:
    return [dict(order) for order in orders_of(signed_in(accounts.customer(request, shop)))]


@site.get("/shops/{shop}/token")
def widget_token(request: Request, shop: Shop) -> str:
    return accounts.token_for(signed_in(accounts.customer(request, shop)), hours=1)


@site.get("/shops/{shop}/staff")
def console(request: Request, shop: Shop) -> Response:
    token = accounts.token_for(signed_in(accounts.supervisor(request, shop)), hours=12)
    return with_login(request, RedirectResponse(f"/hal/ui/staff/#token={token}"))


def create_engine() -> Engine:
    settings = dict(load_config(HERE / "hal.yaml"))
    settings["auth"] = {
        "jwt": {"secret": accounts.SECRET, "tenant_claim": "shop"},
        "guests": {"tenants": list(SHOPS)},
    }
    engine = create_hal_engine(**settings)
    engine.app.include_router(site)
    return engine


def print_links(url: str) -> None:
    shop = url.removesuffix("/hal") + "/shops/otter"
    print(f"Shop:  {shop}?key={accounts.DEMO_KEY}\nStaff: {shop}/staff?key={accounts.DEMO_KEY}", flush=True)


if __name__ == "__main__":
    try:
        create_engine().run(on_listening=print_links)
    except ConfigError as error:  # Such as a missing key, or a port that is taken.
        sys.exit(str(error))
