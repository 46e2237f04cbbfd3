//! Tells the code whether OpenSSL has providers, which came with version 3.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(openssl_3)");
    let version = std::env::var("DEP_OPENSSL_VERSION_NUMBER").ok().and_then(|hex| u64::from_str_radix(&hex, 16).ok());
    if version >= Some(0x3000_0000) {
        println!("cargo::rustc-cfg=openssl_3");
    }
}
