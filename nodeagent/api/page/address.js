// What is on show is all in the address's fragment, so that a reload and the back button keep it.

let address = {};

const given = (values) => Object.entries(values).filter(([, value]) => value || value === 0);
const place = (values) => `#${new URLSearchParams(given(values))}`;
const readAddress = () => (address = Object.fromEntries(new URLSearchParams(location.hash.slice(1))));
const numberIn = (text) => (/^\d{1,15}$/.test(text ?? "") ? Number(text) : null);

// Makes no step in the browser's history.
function replaceAddress(values) {
  if (place(values) !== place(address)) history.replaceState(null, "", place(values));
  readAddress();
}
