"""The chat inside your own FastAPI app, behind its cookie login: python example/mounted.py"""

import os
import secrets
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, HTTPException
from fastapi.requests import HTTPConnection
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBasic, HTTPBasicCredentials

from hal_engine import User, create_hal_engine

# These two stand for your app's accounts and its login sessions.
password = secrets.token_urlsafe()
logins: dict[str, User] = {}


async def authenticate(connection: HTTPConnection) -> User | None:
    return logins.get(connection.cookies.get("login", ""))


engine = create_hal_engine(
    provider=os.environ.get("HAL_MODEL", "mock"), auth=authenticate, transport={"base_path": ""}
)
app = FastAPI(lifespan=engine.lifespan)
app.mount("/assistant", engine.app)


@app.get("/login")
async def login(given: Annotated[HTTPBasicCredentials, Depends(HTTPBasic())]) -> RedirectResponse:
    if given.username != "ada" or not secrets.compare_digest(given.password, password):
        raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})
    cookie = secrets.token_urlsafe()
    logins[cookie] = User(given.username)
    response = RedirectResponse("/assistant/ui/")
    response.set_cookie("login", cookie, httponly=True)  # Behind TLS, add secure=True.
    return response


if __name__ == "__main__":
    port = int(os.environ.get("PORT", 8086))
    print(f"Sign in at http://127.0.0.1:{port}/login as ada, with the password {password}", flush=True)
    uvicorn.run(app, port=port)
