// This module keeps the pages' state while their tab is open. A browser that blocks storage just forgets it.

export function remember(name, value) {
  try {
    sessionStorage.removeItem(`opserve ${name}`); // If the new value does not fit, the old one must not come back.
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
