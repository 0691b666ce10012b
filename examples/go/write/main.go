// Write adds a listener to a segment for an hour, as a tracker would. In the folder above:
//
//	go generate
//	go run ./write 127.0.0.1:50051 events/site gaid:3a97dafe-b3ed-4cf2-ad37-42b5dcff6e20 visited
//
// In a fleet the target is the loader. It reads SEGMENTD_TOKEN.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	pb "segmentd.example/lookup/segmentdv1"
)

const (
	deadline = 5 * time.Second
	lastWait = 1600 * time.Millisecond
)

// It is safe to repeat a write, so one that failed in one of these ways is sent again.
var passing = []codes.Code{codes.Unavailable, codes.ResourceExhausted, codes.DeadlineExceeded}

func main() {
	if len(os.Args) != 5 {
		log.Fatal("usage: write TARGET FEED ID SEGMENT")
	}
	connection, err := grpc.NewClient(os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	change := &pb.Change{Id: os.Args[3], Add: []string{os.Args[4]}, TtlS: 3600}
	answer, err := write(pb.NewWriteServiceClient(connection), &pb.WriteRequest{Feed: os.Args[2], Changes: []*pb.Change{change}})
	if err != nil {
		log.Fatalf("not written: %v", err)
	}
	if len(answer.Ignored) > 0 {
		log.Fatalf("not written: %s", answer.Ignored[0].Cause)
	}
	fmt.Println("written at version", answer.Version)
}

func write(service pb.WriteServiceClient, request *pb.WriteRequest) (*pb.WriteResponse, error) {
	authorized := metadata.AppendToOutgoingContext(context.Background(), "authorization", "Bearer "+os.Getenv("SEGMENTD_TOKEN"))
	for wait := 100 * time.Millisecond; ; wait *= 4 {
		ctx, cancel := context.WithTimeout(authorized, deadline)
		answer, err := service.Write(ctx, request)
		cancel()
		if wait > lastWait || !slices.Contains(passing, status.Code(err)) {
			return answer, err
		}
		time.Sleep(wait)
	}
}
