"""Amazon Bedrock, through its ConverseStream API."""
