//! One test for both backends. Other crates' tests use this too, each with a `Rig` of its own.

/// Makes a test on the simulator, and an ignored one on a GPU, of each `fn(&Rig)`.
macro_rules! on_both_backends {
    ($($case:ident),* $(,)?) => {
        mod on_sim {
            $(#[test]
            fn $case() {
                super::$case(&crate::rig::Rig::sim());
            })*
        }

        #[cfg(feature = "cuda")]
        mod on_cuda {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $case() {
                super::$case(&crate::rig::Rig::cuda());
            })*
        }
    };
}
