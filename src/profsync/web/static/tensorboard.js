// Living in a frame of TensorBoard: its theme, its address bar, and its layout on a phone.

const board = frameElement ? parent : null;

// TensorBoard has a switch of its own for the dark theme.
function followTheme(onChange) {
  const { body } = board.document;
  function follow() {
    document.documentElement.style.colorScheme = body.classList.contains("dark-mode") ? "dark" : "light";
    onChange();
  }
  new MutationObserver(follow).observe(body, { attributeFilter: ["class"] });
  follow();
}

// TensorBoard declares no viewport, so a phone lays it out 980 px wide and shrinks it. This frame undoes that for itself.
function fitPhone() {
  const sides = [screen.width, screen.height];
  const screenWidth = board.matchMedia("(orientation: portrait)").matches ? Math.min(...sides) : Math.max(...sides);
  const scale = Math.max(board.document.documentElement.clientWidth / screenWidth, 1);
  const size = `${100 / scale}%`;
  Object.assign(frameElement.style, { width: size, height: size, transform: `scale(${scale})`, transformOrigin: "0 0" });
}

// A frame's own address is lost in a reload, so TensorBoard's holds it, as ?profsync=.
export function keepAddress() {
  if (!board || !document.documentElement.clientWidth) return; // While another tab is shown, the address is that tab's.
  const address = new URL(board.location);
  if (location.hash) address.searchParams.set("profsync", location.hash.slice(1));
  else address.searchParams.delete("profsync");
  if (address.href !== board.location.href) board.history.replaceState(board.history.state, "", address);
}

export function joinTensorBoard(onTheme) {
  const kept = new URLSearchParams(board.location.search).get("profsync");
  if (kept && !location.hash) history.replaceState(null, "", `#${kept}`);
  addEventListener("hashchange", keepAddress);
  addEventListener("resize", keepAddress);
  followTheme(onTheme);
  if (matchMedia("(pointer: coarse)").matches) {
    board.addEventListener("resize", fitPhone);
    fitPhone();
  }
}
