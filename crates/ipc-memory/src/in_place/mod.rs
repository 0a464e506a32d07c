//! Sharing memory where it is, for a framework that keeps its own count of the users.

mod handle;
mod importer;
mod mapped;
mod server;

pub use importer::PageImporter;
pub use mapped::MappedPages;
pub use server::PageServer;
