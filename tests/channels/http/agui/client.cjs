// AG-UI's own client, driven by lines of JSON. It verifies each stream, and whatever it warns of is reported.
const { HttpAgent } = require(process.argv[2]);
const agents = new Map();
let complaints = [];
console.warn = (...words) => complaints.push(words.join(" "));
console.error = () => {}; // It repeats the error that a run throws.

async function run({ name, url, token, thread, add, state, leaveAt, parameters }) {
  const headers = { Authorization: `Bearer ${token}` };
  if (!agents.has(name)) agents.set(name, new HttpAgent({ url, headers, threadId: thread, initialState: state }));
  const agent = agents.get(name);
  const events = [];
  let thrown = null;
  complaints = [];
  agent.addMessages(add);
  const onEvent = ({ event }) => {
    events.push(event);
    console.log(JSON.stringify({ event }));
    if (event.type === leaveAt) setTimeout(() => agent.abortRun());
  };
  await agent.runAgent(parameters, { onEvent }).catch((error) => (thrown = error.message));
  const { messages, pendingInterrupts: interrupts } = agent;
  return { events, thrown, complaints, messages, interrupts, state: agent.state };
}

require("node:readline")
  .createInterface({ input: process.stdin })
  .on("line", async (line) => console.log(JSON.stringify(await run(JSON.parse(line)))))
  .on("close", () => process.exit());
