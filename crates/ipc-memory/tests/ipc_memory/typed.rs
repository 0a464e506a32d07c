//! Shared memory as typed views.

use ipc_memory::Config;

use crate::rig::Rig;

on_both_backends![both_sides_read_it_on_any_stream_and_a_reclaim_follows_that];

fn both_sides_read_it_on_any_stream_and_a_reclaim_follows_that(rig: &Rig) {
    let (pool, [a, b]) = (rig.pool(Config::new()), [(); 2].map(|()| rig.instance()));
    let mut buffer = pool.alloc(&a, 8).unwrap();
    buffer.fill(1).unwrap();
    let (shared, mut importer) = (pool.share(buffer).unwrap(), rig.importer(Config::new()));
    let imported = importer.open(&shared.ticket().unwrap(), &a).unwrap();
    assert!(imported.view::<[u8; 3]>().is_err());
    let mut copy = b.alloc(16).unwrap().into_typed::<u32>().unwrap();
    copy.copy_from(imported.view().unwrap(), &b).unwrap();
    drop(imported);
    b.stream().synchronize().unwrap();

    let gate = b.stream().hold(std::time::Duration::from_secs(20)).unwrap();
    copy.slice_mut(2..).unwrap().copy_from(shared.view().unwrap(), &b).unwrap();
    shared.reclaim().unwrap().fill(2).unwrap();
    gate.open();
    let mut bytes = [0; 16];
    copy.into_bytes().unwrap().download(0, &mut bytes).unwrap();
    assert_eq!(bytes, [1; 16]);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU and cuBLAS"]
fn imported_weights_work_in_cublas() {
    use cudarc::cublas::{Asum, AsumConfig, CudaBlas};

    let rig = Rig::cuda();
    let (pool, a) = (rig.pool(Config::new()), rig.instance());
    let mut weights = pool.alloc(&a, 8).unwrap().into_typed().unwrap();
    weights.copy_from(&a.upload(&[1.5_f32, 2.0]).unwrap(), &a).unwrap();
    let ticket = pool.share(weights.into_bytes().unwrap()).unwrap().ticket().unwrap();
    let (imported, mut sum) = (rig.importer(Config::new()).open(&ticket, &a).unwrap(), 0.0_f32);
    let context = cudarc::driver::CudaContext::new(0).unwrap();
    let blas = CudaBlas::new(unsafe { a.as_cudarc(&context) }.unwrap().clone()).unwrap();
    unsafe { blas.asum(AsumConfig { n: 2, incx: 1 }, &imported.view::<f32>().unwrap(), &mut sum) }
        .unwrap();
    assert_eq!(sum, 3.5);
}
