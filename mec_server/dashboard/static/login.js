// The login token, which the link from `mecfl dashboard` delivers as `?token=`.
// It is kept in localStorage, because a browser would send a cookie to every port of the host,
// including those on which other users listen.

const TOKEN_KEY = "mecfl-token";
let linkToken = null;

/** Moves the token from the address into storage, so that a copied address does not contain it. */
export function storeLoginToken() {
  linkToken = new URLSearchParams(location.search).get("token");
  if (!linkToken) return;
  history.replaceState(null, "", location.pathname + location.hash);
  accessStorage((storage) => storage.setItem(TOKEN_KEY, linkToken));
}

export function getLoginHeaders() {
  const token = accessStorage((storage) => storage.getItem(TOKEN_KEY)) ?? linkToken;
  return token ? { Authorization: `Bearer ${encodeURIComponent(token)}` } : {};
}

/** Forgets a token that the server has refused, so that a password login can take its place. */
export function clearLoginToken() {
  linkToken = null;
  accessStorage((storage) => storage.removeItem(TOKEN_KEY));
}

/** Returns `action(localStorage)`, or null if the browser's settings forbid storage. */
function accessStorage(action) {
  try {
    return action(localStorage);
  } catch {
    return null;
  }
}
