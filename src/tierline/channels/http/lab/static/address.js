// The address says what is open, so a reload or a link leads to the same place. It never keeps the token.

const TOKEN = `tierline token ${location.pathname}`; // Two apps may be mounted on one origin.
const fragment = () => new URLSearchParams(location.hash.slice(1));

export const token = () => sessionStorage.getItem(TOKEN);
export const keepToken = (value) => sessionStorage.setItem(TOKEN, value);
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** Moves a token from the address bar to this tab's storage, and says whether there was one. */
export function takeToken() {
  const fields = fragment();
  if (!fields.has("token")) return false;
  keepToken(fields.get("token"));
  fields.delete("token");
  history.replaceState(null, "", location.pathname + location.search + (fields.size ? `#${fields}` : ""));
  return true;
}

export const route = () => ({ session: fragment().get("session"), inbox: fragment().has("inbox") });
export const linkTo = (session) => `#${new URLSearchParams({ session })}`;
