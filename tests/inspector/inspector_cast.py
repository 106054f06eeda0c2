"""A store with actors in every state for the inspector to show, and a reader of its pages."""

from contextlib import asynccontextmanager
from html.parser import HTMLParser

import anyio
import httpx

import perdure
from perdure import Context
from perdure.inspector import create_app

app = perdure.App()

AWKWARD = [
    "<img src=x onerror=\"document.title='ran'\">",
    "</title></pre><script>document.title='ran'</script>",
    "\"' onfocus=alert(1) &amp; {{ 7*7 }}",
    "a/b/../c\\d",
    "..",
    ".",
    "100% %2F %s +?#&id=x",
    "  two  spaces ",
    "tab\tline\nbreak\r\x1b[31m\u202etxet",
    "naïve 名前 🙂",
    "می\u200cشود\u3000a\u00a0b 👩\u200d💻",
    str(2**63 - 1),
]
INTEGERS = [2**63 - 1, -(2**63), 2**53 + 1]


def shown(text):
    """As the inspector writes it: with JSON's escapes for what cannot be seen."""
    return text.translate({9: r"\t", 10: r"\n", 13: r"\r", 27: r"\u001b", 0x202E: r"\u202e"})


@app.activity
async def reserve(item: str) -> str:
    return item


@app.activity
async def charge() -> None:
    raise OSError("the card was declined")


@app.activity(retry=perdure.Retry(5, delay=3600, max_delay=3600))
async def notify() -> None:
    raise OSError("the mail server is down")


@app.actor
async def ship(ctx: Context) -> str:
    if ctx.incarnation == 1:
        ctx.continue_as_new()
    return "shipped"


@app.actor
async def order(ctx: Context, round: int) -> None:
    if round == 2:
        await ctx.race(ctx.receive("returns", int), ctx.run(notify), ctx.sleep(86_400))
    ctx.kv["item"] = await ctx.run(reserve, await ctx.receive("cart"))
    await ctx.race(ctx.sleep(3600), ctx.wait_signal("approve"))
    await ctx.race(ctx.sleep(0), ctx.wait_signal("coupon"))
    await ctx.gather(ctx.run(charge), return_exceptions=True)
    await ctx.call(ship, id="parcel")
    ctx.set_status("shipped")
    ctx.continue_as_new(2)


@app.actor
async def awkward(ctx: Context, text: str) -> None:
    ctx.kv[text] = text
    ctx.set_status(text)
    await ctx.receive(text, list[int])
    await ctx.spawn(idle, id=f"{text}!")
    await ctx.receive("bug")
    raise KeyError(text) from ValueError(text)


@app.actor
async def idle(ctx: Context) -> None:
    await ctx.wait_signal("never")


@app.actor
async def failing(ctx: Context) -> None:
    raise perdure.Fail("out of stock")


async def reaches(ref, condition):
    async for info in ref.watch():
        if condition(info):
            return ref


async def until(condition):
    while not await condition():
        await anyio.sleep(0.005)


async def populate(store):
    async with app.open(store, durability="process") as rt:
        ref = await rt.spawn(order, 1, id="order")
        await ref.send_many("cart", ["tea", "milk", "jam"])
        await ref.signal("approve")
        await ref.send("returns", "not a number")
        await reaches(ref, lambda info: info.dead_letters)
        while [activity.attempt for activity in await ref.activities()] != [2]:
            pass
        for text in AWKWARD:
            ref = await rt.spawn(awkward, text, id=text)
            await ref.send_many(text, [text, INTEGERS, text])
            await ref.send("bug", None)
            await reaches(ref, lambda info: info.status == "stalled")
        await reaches(await rt.spawn(failing, id="failing"), lambda info: info.error)
        await (await rt.spawn(idle, id="terminated")).terminate("no longer wanted")
        await rt.spawn("unknown", id="unserved")
        await rt.spawn(idle, id="delayed", delay=3600)


@asynccontextmanager
async def inspecting(client, **options):
    """A function that gets a page. Its `post` submits a page's form."""
    transport = httpx.ASGITransport(create_app(client, **options))
    async with httpx.AsyncClient(
        transport=transport, base_url="http://localhost", follow_redirects=True
    ) as http:

        async def get(url, **parameters):
            return Page(await http.get(url, params=parameters or None))

        async def post(page, **fields):
            url, data = page.resolve(page.action), page.hidden | fields
            return Page(await http.post(url, data=data, headers={"origin": "http://localhost"}))

        get.post, get.http = post, http
        yield get


class Page(HTMLParser):
    """A response's text, and its links as dicts of their attributes, text and section."""

    def __init__(self, response):
        super().__init__()
        self.url, self.status, self.size = response.url, response.status_code, len(response.content)
        self.links, self.tags, self._texts, self._link = [], set(), [], None
        self.html, self.action, self.hidden, self._section = response.text, None, {}, ""
        self.feed(response.text)
        self.text = self.within(None)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        given = dict(attributes)
        if tag == "a":
            self._link = {"class": "", "text": "", "section": self._section, **given}
            self.links.append(self._link)
        elif tag == "section":
            self._section = given.get("id", "")
        elif tag == "form" and given.get("method") == "post":
            self.action = given["action"]
        elif tag == "input" and given.get("type") == "hidden":
            self.hidden[given["name"]] = given["value"]
        elif tag in ("td", "th", "dd", "dt"):
            self.handle_data(" ")

    def handle_endtag(self, tag):
        if tag == "a":
            self._link = None
        elif tag == "section":
            self._section = ""

    def handle_data(self, data):
        self._texts.append((self._section, data))
        if self._link is not None:
            self._link["text"] += data

    def within(self, section):
        return " ".join("".join(t for at, t in self._texts if section in (None, at)).split())

    def resolve(self, href):
        return str(self.url.join(href))

    def link(self, text, section=None):
        found = (a for a in self.links if a["text"] == text and section in (None, a["section"]))
        return next((self.resolve(a["href"]) for a in found if "href" in a), None)

    def texts(self, css_class, section=None):
        found = (a for a in self.links if section in (None, a["section"]))
        return [link["text"] for link in found if css_class in link["class"].split()]
