//! The API over real sockets, with a script in place of the model.

mod bodies;
mod clients;
mod dialects;
mod fixture;
mod guards;
mod native;
mod openapi;
mod streams;
mod vectors;

pub use self::openapi::note_field;
