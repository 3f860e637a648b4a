// The reader's choices, kept in the tab's history entry, so that a reload restores them.

const pageState = { ...history.state };

function loadState(key) {
  return pageState[key];
}

function saveState(key, value) {
  pageState[key] = value;
  history.replaceState(pageState, "");
}

// A link to a section makes a new entry, which starts without state.
addEventListener("hashchange", () => history.replaceState(pageState, ""));
