// Nothing but the sign-in form is shown until the server has accepted a token.

import { forgetToken, keepToken, takeToken, token } from "./address.js";
import { get } from "./api.js";
import { byId } from "./dom.js";
import { Lab } from "./lab.js";
import { action, icon } from "./parts.js";

const THEME = "tierline theme";

async function enter() {
  const [me, { agents }] = await Promise.all([get("me"), get("agents")]);
  if (!agents.length) throw new Error("No agent here serves you. Ask whoever runs this service for access.");
  byId("door").hidden = true;
  byId("lab").hidden = false;
  byId("token").value = "";
  addEventListener("signedout", leave);
  new Lab(me, agents);
}

function refuse(error) {
  if (error?.status === 401) forgetToken();
  byId("refused").textContent =
    error?.status === 401 ? "The server does not accept that token." : (error?.message ?? "");
  byId("door").hidden = false;
  byId("token").focus();
}

/** A reload leaves nothing of one user's in the page for the next. */
function leave() {
  forgetToken();
  location.reload();
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.dataset.theme = dark ? "light" : "dark"));
}

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
for (const element of document.querySelectorAll("[data-icon]")) element.prepend(icon(element.dataset.icon));
byId("theme").onclick = switchTheme;
byId("sign-out").onclick = leave;
byId("sign-in").onsubmit = action(() => {
  keepToken(byId("token").value.trim());
  return enter();
}, refuse);
addEventListener("hashchange", () => takeToken() && location.reload());

takeToken();
if (token()) enter().catch(refuse);
else refuse();
