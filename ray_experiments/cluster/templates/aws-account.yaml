# What an rlsweep cluster needs in an AWS account. Left to itself, Ray would give the head full
# access to EC2 and S3, and open SSH to every address.
AWSTemplateFormatVersion: "2010-09-09"
Description: The role and the firewall of rlsweep clusters

Parameters:
  SshFrom:
    Type: String
    Description: The addresses that may reach the machines by SSH, such as 203.0.113.7/32
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/([89]|[12]\d|3[012])'

Resources:
  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupName: rlsweep
      GroupDescription: SSH from one network, and anything between the machines
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}

  BetweenMachines:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {"Fn::GetAtt": [Firewall, GroupId]}
      SourceSecurityGroupId: {"Fn::GetAtt": [Firewall, GroupId]}
      IpProtocol: "-1"

  # This is how cluster.yaml names the firewall. Ray then launches in the firewall's VPC. Given only
  # the firewall's name, it might pick another VPC and make an open firewall of that name there.
  BehindTheFirewall:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: rlsweep
      LaunchTemplateData:
        SecurityGroupIds: [{"Fn::GetAtt": [Firewall, GroupId]}]

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: rlsweep-head
      Roles: [{Ref: HeadRole}]

  # Workers get no role, so the head need not pass one on.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: autoscaling
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: ListMachines
                Effect: Allow
                Action: ["ec2:DescribeInstances"]
                Resource: "*"
              - Sid: LaunchOnlyTaggedMachines
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource: "arn:aws:ec2:*:*:instance/*"
                Condition: {StringLike: {"aws:RequestTag/ray-cluster-name": "rlsweep*"}}
              - Sid: UseWhatALaunchNeeds
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource:
                  - "arn:aws:ec2:*::image/*"
                  - "arn:aws:ec2:*:*:key-pair/*"
                  - "arn:aws:ec2:*:*:launch-template/*"
                  - "arn:aws:ec2:*:*:network-interface/*"
                  - "arn:aws:ec2:*:*:security-group/*"
                  - "arn:aws:ec2:*:*:spot-instances-request/*"
                  - "arn:aws:ec2:*:*:subnet/*"
                  - "arn:aws:ec2:*:*:volume/*"
              - Sid: TagAtLaunch
                Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: "arn:aws:ec2:*:*:instance/*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Sid: ManageOnlyTaggedMachines
                Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "arn:aws:ec2:*:*:instance/*"
                Condition: {StringLike: {"aws:ResourceTag/ray-cluster-name": "rlsweep*"}}
              - Sid: LookUpUbuntu
                Effect: Allow
                Action: ["ssm:GetParameters"]
                Resource:
                  - "arn:aws:ssm:*::parameter/aws/service/canonical/*"
                  - "arn:aws:ssm:*::parameter/aws/service/deeplearning/*"
              - Sid: FirstSpotRequestOfAnAccount
                Effect: Allow
                Action: ["iam:CreateServiceLinkedRole"]
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
