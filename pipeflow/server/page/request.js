// Requests to the server that this page came from, wherever that is mounted.

export class Refusal extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export async function post(path, token, body = {}) {
  const response = await fetch(new URL(`../${path}`, import.meta.url), {
    method: "POST",
    headers: {
      "content-type": "application/json",
      ...(token && { authorization: `Bearer ${encodeURIComponent(token)}` }),
    },
    body: JSON.stringify(body),
  });
  if (!response.ok) throw new Refusal(response.status, (await response.text()).trim());
  return response.json();
}
