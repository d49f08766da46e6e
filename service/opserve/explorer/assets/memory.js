// What the pages keep while their tab is open. A browser that blocks storage just forgets.

export function remember(name, value) {
  try {
    sessionStorage.setItem(`opserve ${name}`, JSON.stringify(value));
  } catch {}
}

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`opserve ${name}`));
  } catch {
    return null;
  }
}
