// Opens a page in Chromium, types at it with only the keyboard, and prints as JSON what it then shows.
//
//   node browse.mjs CHROMIUM PROFILE_FOLDER WIDTH URL KEYS [SCREENSHOT]
//
// In KEYS a tab is the Tab key, and a line feed is Enter, after which it waits for the next page.

import { Buffer } from "node:buffer";
import { spawn } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { writeFileSync } from "node:fs";
import process from "node:process";

const [chromium, profile, width, url, keys, screenshot] = process.argv.slice(2);
const flags = [
  ...["--headless", "--disable-gpu", "--no-sandbox", "--no-first-run", "--disable-background-networking"],
  ...["--disable-component-update", "--remote-debugging-pipe", `--user-data-dir=${profile}`],
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];
const browser = spawn(chromium, flags, { stdio: ["ignore", "ignore", "ignore", "pipe", "pipe"], timeout: 90_000 });

// Each message of the DevTools protocol is JSON, ended by a zero byte.
const messages = new EventEmitter();
let [unread, lastId, sessionId] = ["", 0, undefined];
browser.stdio[4].setEncoding("utf8").on("data", (text) => {
  const parts = (unread + text).split("\0");
  unread = parts.pop();
  for (const message of parts.map((part) => JSON.parse(part))) messages.emit(message.id ?? message.method, message);
});

async function send(method, params = {}) {
  browser.stdio[3].write(`${JSON.stringify({ id: ++lastId, method, params, sessionId })}\0`);
  const [{ result, error }] = await once(messages, lastId);
  if (error) throw new Error(`${method}: ${error.message}`);
  return result;
}

async function evaluate(expression) {
  return (await send("Runtime.evaluate", { expression, returnByValue: true, awaitPromise: true })).result.value;
}

/** The focus moves to a page's first field only when the page is drawn. */
async function untilDrawn(start) {
  await Promise.all([once(messages, "Page.loadEventFired"), start()]);
  await evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))");
}

async function press(key, windowsVirtualKeyCode, text) {
  for (const type of ["keyDown", "keyUp"]) await send("Input.dispatchKeyEvent", { type, key, windowsVirtualKeyCode, text });
}

const { targetId } = await send("Target.createTarget", { url: "about:blank" });
({ sessionId } = await send("Target.attachToTarget", { targetId, flatten: true }));
await send("Emulation.setDeviceMetricsOverride", { width: Number(width), height: 900, deviceScaleFactor: 1, mobile: false });
await send("Page.enable");
await untilDrawn(() => send("Page.navigate", { url }));
for (const part of keys.split(/([\t\n])/).filter(Boolean)) {
  if (part === "\t") await press("Tab", 9);
  else if (part === "\n") await untilDrawn(() => press("Enter", 13, "\r"));
  else await send("Input.insertText", { text: part });
}

const shown = await evaluate(`({
  url: location.href,
  text: document.body.innerText,
  foreign_elements: document.querySelectorAll("script, img, i").length,
  off_screen: [...document.querySelectorAll("section, input, button, .stack td, .overlap *")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth).length,
})`);
if (screenshot) {
  const { data } = await send("Page.captureScreenshot", { captureBeyondViewport: true });
  writeFileSync(screenshot, Buffer.from(data, "base64"));
}
console.log(JSON.stringify(shown));
sessionId = undefined;
await Promise.all([once(browser, "exit"), send("Browser.close")]);
