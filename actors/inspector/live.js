// Keeps a page current by fetching it again, unless the reader is in the middle of something.
const PERIOD = 3000;
const PATIENCE = 20000;

function isBusy() {
  const inUse = document.querySelector("main :focus-visible, main details[open]");
  return document.hidden || inUse || !getSelection().isCollapsed;
}

async function refresh() {
  const response = await fetch(location.origin + location.pathname + location.search, {
    signal: AbortSignal.timeout(PATIENCE),
  });
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (isBusy()) return;
  const scrolled = [...document.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
  document.querySelector("main").replaceWith(page.querySelector("main"));
  document.querySelectorAll(".scroll").forEach((each, n) => (each.scrollLeft = scrolled[n] ?? 0));
}

async function keepCurrent() {
  if (!isBusy()) {
    const failed = await refresh().then(() => false, () => true);
    document.querySelector("#stale").hidden = !failed;
  }
  setTimeout(keepCurrent, PERIOD);
}

setTimeout(keepCurrent, PERIOD);
