// Sends an OpenRTB bid request as it is, and prints the listener's segments and the campaigns that match.
//
//   node examples/bid.mjs 127.0.0.1:50051 12345 < bid.json
//
// It reads SEGMENTD_TOKEN, and SEGMENTD_DEADLINE_MS (default 100).

import { once } from "node:events";
import { request } from "node:http";
import process from "node:process";
import { json, text } from "node:stream/consumers";

/** Returns segmentd's answer in time, or throws. From version 19 on, Node keeps the connection for the next bid. */
async function enrich(address, account, bid) {
  const { SEGMENTD_TOKEN = "", SEGMENTD_DEADLINE_MS = "100" } = process.env;
  const call = request(`http://${address}/openrtb/${encodeURIComponent(account)}`, {
    method: "POST",
    headers: { "Content-Type": "application/json", Authorization: `Bearer ${SEGMENTD_TOKEN}` },
    signal: AbortSignal.timeout(Number(SEGMENTD_DEADLINE_MS)),
  });
  const [response] = await once(call.end(bid), "response");
  const answer = await json(response);
  if (response.statusCode !== 200) throw new Error(`${answer.code}: ${answer.message}`);
  // Without one of its feeds, a listener would seem to be outside the segments that a buyer excludes.
  if (answer.unavailable_feeds.length > 0) throw new Error(`feeds are unavailable: ${answer.unavailable_feeds}`);
  return answer;
}

const [address, account] = process.argv.slice(2);
if (!account) {
  console.error("usage: node bid.mjs HOST:PORT ACCOUNT < bid.json");
  process.exit(2);
}
const bid = await text(process.stdin);
try {
  const { user, campaigns } = await enrich(address, account, bid);
  for (const feed of user.data) feed.segment.forEach(({ id }) => console.log(`${feed.id}:${id}`));
  for (const { campaign_id, cpm_micros } of campaigns) console.log(`${campaign_id} at $${cpm_micros / 1e6}`);
} catch (error) {
  // Nothing is known of the listener, so no campaign that names a segment may run, even to exclude it.
  console.error(`serving an untargeted ad: ${error.name === "AbortError" ? "the deadline passed" : error.message}`);
}
