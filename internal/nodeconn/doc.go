// Package nodeconn connects to one node by the best path, and moves requests and bytes over it. Clients use it, and so
// do nodes to reach each other. It knows nothing of the cluster map, and never repeats a request on another session.
//
// It has three levels:
//
//   - A [Dialer] is what all connections of one caller share: its options, and its memory that is registered for RDMA.
//   - A [Conn] stands for one incarnation of one node. It opens a session at first use, and another when that is lost.
//   - A [Session] is one handshake with the node. Its control side is gRPC, and keeps the read lease (package control).
//     Its data side is a path of package transport. On a one-sided path it also has a table for package lookup.
//
// It keeps these invariants:
//
//   - Nothing of an ended session is used by the next: no handle, address, mapping or rkey.
//   - A session's mapping of the node's memory stays valid until its last user has released it, even after it has ended.
//   - A failed [Session.Call] says which requests the node may have run. Whether to repeat those is up to the caller.
//   - When a call returns, nothing touches the caller's buffers any more.
//
// The files are:
//
//	dialer.go     the Dialer
//	conn.go       the Conn: reconnecting, and spreading calls over UCX workers
//	connect.go    the handshake, which ranks the paths that a node offers and tries them in turn
//	session.go    the life of a Session, and its errors
//	call.go       how requests travel in frames
//	transfer.go   moving the bytes of pinned and reserved values; transfer_two_sided.go does it with requests
//	upload.go     the first two steps of a large put
//	device.go     transfers to and from an accelerator's memory; device_mapped.go does them on shm
//	watch.go      waiting for a key to change
//	touch.go      reporting one-sided reads, for the node's eviction policy
//
// Dialer.mu, watches.mu, touches.mu and extentCutter.mu are leaves. None is held during I/O.
package nodeconn
