// Requests to the server's JSON API, and the form for its bearer token.

import { createHtml } from "./dom.js";

const TOKEN_KEY = "token"; // in sessionStorage, which is limited to this origin and tab

export class UnauthorizedError extends Error {}

/** Sends `parameters` as the JSON body of `/api/ask`, or as the query of any other `endpoint`. */
export async function fetchJson(endpoint, parameters, signal) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const request =
    endpoint === "ask"
      ? fetch("/api/ask", { method: "POST", body: JSON.stringify(parameters), headers, signal })
      : fetch(`/api/${endpoint}?${new URLSearchParams(parameters)}`, { headers, signal });
  const response = await request.catch(() => {
    throw new Error("The server is unreachable. Check that it is still running.");
  });
  if (response.status === 401) throw new UnauthorizedError(token ? "Wrong token." : "This server needs a token.");
  const body = await response.json().catch(() => {
    throw new Error(`The response has status ${response.status} and is not JSON.`);
  });
  if (!response.ok) throw new Error(body.error);
  return body;
}

export function renderTokenForm(onSubmit) {
  const attributes = { type: "password", "aria-label": "Token", pattern: "\\s*[!-~]+\\s*", required: "" };
  const input = createHtml("input", attributes);
  const form = createHtml("form", {}, input, createHtml("button", {}, "Sign in"));
  form.onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN_KEY, input.value.trim());
    onSubmit();
  };
  return form;
}
