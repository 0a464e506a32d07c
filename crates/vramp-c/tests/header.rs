//! The header is what the source gives.

#[test]
fn the_header_is_up_to_date() {
    let (folder, mut generated) = (env!("CARGO_MANIFEST_DIR"), Vec::new());
    let config = cbindgen::Config::from_file(format!("{folder}/cbindgen.toml")).unwrap();
    let builder =
        cbindgen::Builder::new().with_config(config).with_src(format!("{folder}/src/lib.rs"));
    builder.generate().unwrap().write(&mut generated);

    let path = format!("{folder}/include/vramp.h");
    if std::env::var_os("VRAMP_BLESS").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read(&path).unwrap() == generated, "its preamble says how to renew {path}");
}
