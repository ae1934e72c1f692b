// A question as a form, the same in the chat and in the inbox. What a person sees in its fields is what they approve.

import { path, post } from "./api.js";
import { h } from "./dom.js";
import { argumentField, field, formField } from "./fields.js";
import { action, block, icon } from "./parts.js";

export function questionCard(session, question, me, answered) {
  const { body, read, yes, no } = question.kind === "approval" ? approval(question) : inputRequest(question);
  const problem = h("p.problem", { role: "alert" });
  const answer = (given) =>
    action(
      async (event) => {
        problem.textContent = "";
        await post(path`sessions/${session}/questions/${question.id}`, given(event));
        await answered();
      },
      (error) => (problem.textContent = error.message),
    );
  const deny = answer(() => ({ approve: false, reason: reason.value.trim() || undefined }));
  const reason = h("input", {
    "aria-label": `Reason, if you ${no.toLowerCase()}`,
    placeholder: `Reason, if you ${no.toLowerCase()}`,
    onkeydown: (event) => event.key === "Enter" && deny(event), // The form's own Enter would approve.
  });
  const needed = question.kind === "approval" ? ["approver", ...(question.roles ?? [])] : [];
  const lacking = needed.filter((role) => !me.roles.includes(role));
  const mayApprove = !lacking.length;
  const option = (value) => h("button", { type: "button", onclick: answer(() => ({ value })) }, value);
  return h(
    "form.question.card",
    { onsubmit: answer(() => ({ approve: true, ...read() })), onclick: ignoreSecond },
    h("h3", null, icon("question"), h("span", null, question.title)),
    question.access_warning && h("p.verbatim", null, h("strong", null, question.access_warning)),
    h(question.cause === "policy" ? "small.verbatim" : "p.verbatim", null, question.prompt),
    question.expires && h("small", null, `Expires ${new Date(question.expires).toLocaleString()}`),
    question.options?.length > 0 && h("div.row.options", null, question.options.map(option)),
    body,
    !mayApprove &&
      h("small", null, `To approve takes the role ${lacking.join(" and the role ")}. It is in every approver's inbox.`),
    problem,
    h(
      "div.row",
      null,
      reason,
      h("button", { type: "button", onclick: deny }, no),
      h("button.primary", { disabled: !mayApprove }, yes),
    ),
  );
}

/** By the second click of a double one, the next question may have taken this one's place. */
function ignoreSecond(event) {
  if (event.detail > 1 && event.target.matches(".primary")) event.preventDefault();
}

function approval(question) {
  const words = { yes: "Approve", no: "Deny" };
  const given = Object.entries(question.arguments ?? {});
  if (!question.is_call_approval) {
    // The call has begun, so its arguments can no longer change.
    const { body, read } = question.schema ? form(question.schema) : { read: () => ({}) };
    return { ...words, read, body: [given.length > 0 && block(question.arguments), body] };
  }
  const fields = given.map(([name, value]) => argumentField(name, value));
  const read = () => (fields.some((one) => one.edited()) ? { arguments: values(fields) } : {});
  return { ...words, read, body: fields.map((one) => one.element) };
}

function inputRequest(question) {
  const words = { yes: "Answer", no: "Decline" };
  if (question.schema) return { ...words, ...form(question.schema) };
  const input = h("input", { required: true, autocomplete: "off" });
  return { ...words, body: field("Your answer", input), read: () => ({ value: input.value }) };
}

function form(schema) {
  const parts = Object.entries(schema.properties ?? {}).filter(([, part]) => part instanceof Object);
  const fields = parts.map(([name, part]) => formField(name, part, schema.required?.includes(name) ?? false));
  return { body: fields.map((one) => one.element), read: () => ({ value: values(fields) }) };
}

const values = (fields) => Object.fromEntries(fields.map((one) => [one.name, one.read()]));
