// What the pages keep while their tab is open. A browser that blocks storage just forgets.

export function remember(name, value) {
  try {
    sessionStorage.removeItem(`opserve ${name}`); // if the new value does not fit, the old one must not come back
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
