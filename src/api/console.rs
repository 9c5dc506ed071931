//! The console's three files, which `web-demo/bundle.js` generates. They hold nothing about the
//! server, so they need no key; the page asks for one when the routes that it calls do.

use warp::{
    Reply,
    http::{HeaderValue, header},
};

use super::{
    call::{Action, Call},
    error::ApiError,
};

/// Even if a model's text did reach the page as markup, it could run nothing and fetch nothing.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub fn page(_: &Call) -> Result<Action, ApiError> {
    Ok(file("text/html; charset=utf-8", include_str!("console/index.html")))
}

pub fn script(_: &Call) -> Result<Action, ApiError> {
    Ok(file("text/javascript; charset=utf-8", include_str!("console/console.js")))
}

pub fn styles(_: &Call) -> Result<Action, ApiError> {
    Ok(file("text/css; charset=utf-8", include_str!("console/console.css")))
}

fn file(content_type: &'static str, text: &'static str) -> Action {
    let mut response = text.into_response();
    for (name, value) in [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        // After an upgrade, the page must match the routes.
        (header::CACHE_CONTROL, "no-cache"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Action::Reply(response)
}
