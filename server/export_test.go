package server

import (
	"fmt"

	"github.com/cockroachdb/pebble/v2/vfs"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// OnFiles returns the config with its data folder on another file system.
func (c Config) OnFiles(files vfs.FS) Config {
	c.files = files
	return c
}

// Methods returns the RPCs of every service that the program links, which include all that a node serves.
func Methods() (methods []string) {
	for file := range protoregistry.GlobalFiles.RangeFiles {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				methods = append(methods, fmt.Sprintf("/%s/%s", service.FullName(), service.Methods().Get(j).Name()))
			}
		}
	}
	return methods
}
