// Calls to the server.

import { byId } from "./dom.js";

const RETRIES = 5;

function signIn() {
  const dialog = byId("sign-in");
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true })).then(() => {
    if (byId("token").checkValidity()) sessionStorage.token = byId("token").value;
  });
}

async function send(method, path, body, retries = RETRIES) {
  const headers = sessionStorage.token ? { Authorization: `Bearer ${sessionStorage.token}` } : {};
  const isData = body !== undefined && !(body instanceof Blob);
  if (isData) headers["Content-Type"] = "application/json";
  const answer = await fetch(path, { method, headers, body: isData ? JSON.stringify(body) : body }).catch(() => {
    throw new Error("The server does not answer. Is it still running?");
  });
  if (answer.ok) return answer;
  if (answer.status === 401) {
    await signIn();
    return send(method, path, body, retries);
  }
  if (answer.headers.has("Retry-After") && retries) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * answer.headers.get("Retry-After")));
    return send(method, path, body, retries - 1);
  }
  const problem = await answer.json().catch(() => ({ detail: `the server answered ${answer.status}` }));
  throw new Error(problem.detail[0].toUpperCase() + problem.detail.slice(1));
}

export async function call(method, path, body) {
  const answer = await send(method, path, body);
  return answer.status === 204 ? null : answer.json();
}

// An address for a file. It is fetched here, since an image or a link could not send the token.
export async function fileUrl(path) {
  return URL.createObjectURL(await (await send("GET", path)).blob());
}
