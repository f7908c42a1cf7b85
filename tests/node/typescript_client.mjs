// Runs a plan (see tests/clients/drive.py) with the TypeScript client of one generation.
// Usage: node typescript_client.mjs 1|2 < plan.json

import { json } from "node:stream/consumers";

const MODULES = {
  1: ["sdk/client/index.js", "sdk/client/stdio.js", "sdk/client/streamableHttp.js"],
  2: ["client", "client/stdio"],
};
const CLIENT_METHODS = {
  "tools/list": "listTools",
  "tools/call": "callTool",
  "resources/list": "listResources",
  "resources/templates/list": "listResourceTemplates",
  "resources/read": "readResource",
  "prompts/list": "listPrompts",
  "prompts/get": "getPrompt",
  "completion/complete": "complete",
};

const modules = MODULES[process.argv[2]].map((name) => import(`@modelcontextprotocol/${name}`));
const sdk = Object.assign({}, ...(await Promise.all(modules)));
const plan = await json(process.stdin);

const transport = plan.url
  ? new sdk.StreamableHTTPClientTransport(new URL(plan.url), {
      requestInit: { headers: plan.headers },
    })
  : new sdk.StdioClientTransport({ command: plan.command[0], args: plan.command.slice(1) });
const options = plan.mode === "auto" ? { versionNegotiation: { mode: "auto" } } : {};
const client = new sdk.Client({ name: "tour", version: "1" }, options);

// The first generation tells the negotiated revision to its transport only.
let version;
const tellTransport = transport.setProtocolVersion?.bind(transport);
transport.setProtocolVersion = (negotiated) => {
  version = negotiated;
  tellTransport?.(negotiated);
};
await client.connect(transport);

const outcomes = [];
for (const [method, params] of plan.steps) {
  try {
    outcomes.push({ result: await client[CLIENT_METHODS[method]](params) });
  } catch (error) {
    outcomes.push({ error: { code: error.code, message: error.message } });
  }
}
await client.close();
console.log(JSON.stringify({ version, outcomes }));
