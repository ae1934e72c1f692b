// Runs tasks on FlowGram's own runtime, and judges our replies by the interface's own schemas.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const [runtime, face] = await Promise.all(
  process.argv.slice(2).map((folder) => import(pathToFileURL(`${folder}/dist/esm/index.js`))),
);
const { url, headers, tasks } = JSON.parse(readFileSync(0, "utf8"));
console.log = console.error = () => {};

async function ours(name, input) {
  const { method, path, schema } = face.FlowGramAPIs[name];
  const query = method === "GET" ? `?${new URLSearchParams(input)}` : "";
  const body = query ? undefined : JSON.stringify(input);
  const options = { method, body, headers: { ...headers, "Content-Type": "application/json" } };
  const output = await (await fetch(`${url}/api${path}${query}`, options)).json();
  schema.output.parse(output);
  return output;
}

async function run(call, task) {
  const { valid } = await call("TaskValidate", task);
  if (!valid) return { valid };
  const id = await call("TaskRun", task);
  let report;
  while (!(report = await call("TaskReport", id)).workflowStatus.terminated) {
    await new Promise((resolve) => setTimeout(resolve, 100));
  }
  return { valid, report, result: await call("TaskResult", id), cancel: await call("TaskCancel", id) };
}

const theirs = (name, input) => runtime.WorkflowRuntimeAPIs[name](input);
const both = async ([name, task]) => [name, await Promise.all([run(ours, task), run(theirs, task)])];
const results = Object.fromEntries(await Promise.all(Object.entries(tasks).map(both)));
await ours("ServerInfo");
process.stdout.write(JSON.stringify(results), () => process.exit());
