//! Usage: `weir-bindgen WASM FOLDER`. Writes the module, its JavaScript and its types into the folder.

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [wasm, folder] = &arguments[..] else { bail!("usage: weir-bindgen WASM FOLDER") };
    let mut bindgen = Bindgen::new();
    bindgen.web(true)?.typescript(true).omit_default_module_path(false).remove_name_section(true);
    bindgen.input_path(wasm).generate(folder)
}
