import pytest
from pydantic import BaseModel

from hal_engine import ConfigError, Finish, MockProvider, ProviderError, create_hal_engine
from tests.support.vendors.openai_chat import OpenAIChatServer


class City(BaseModel):
    name: str


async def generate(provider, schema=City, **options):
    async with create_hal_engine(provider=provider) as engine:
        return await engine.generate_structured("A city?", schema, **options)


@pytest.mark.parametrize(
    "form", ["{}", "```json\n{}\n```", "Here:\n```JSON\n{}\n```\nEnjoy.", "<think>Hm.</think>{}"]
)
async def test_the_value_is_found_however_the_model_wraps_it(form):
    assert await generate(MockProvider([form.format('{"name": "```a```"}')])) == City(name="```a```")


async def test_a_reply_that_does_not_fit_is_sent_back_with_the_cause():
    async with OpenAIChatServer(["", '{"name": 1}', '{"name": "Oslo"}']) as vendor:
        assert await generate(vendor.settings(), City.model_json_schema()) == {"name": "Oslo"}
    assert "$.name" in vendor.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [("{}", "name: Field required"), (["{", Finish("length")], "cut off"), (Finish("refusal"), "refused")],
)
async def test_a_model_that_gives_no_value_is_an_error_with_the_cause(reply, cause):
    with pytest.raises(ProviderError, match=cause):
        await generate(MockProvider([reply]), retries=0)


@pytest.mark.parametrize("options", [{"schema": list[str]}, {"schema": {"type": "x"}}, {"retries": -1}])
async def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        await generate(MockProvider([]), **options)
