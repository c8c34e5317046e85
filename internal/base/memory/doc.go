// Package memory keeps a node's bytes off the Go heap. A [Provider] gets pages
// and a [Pool] carves them; neither knows the other's policy.
//
// A node has one contiguous [Space], and an address is an offset in it. For
// registration with a device the space is cut into regions, which a block may
// span, so no value is limited to one region.
package memory
